"""How much of a small adapter reaches a bf16 generator: `python -m experiments.bench.lora_rounding`.

The adapter is what a few AdamW steps at lr 1e-5 make of a steady gradient. Only the merged weights are rounded, and the
model runs in fp32, so that the figures show the merge alone.
"""

import copy

import peft
import torch
import transformers
from torch import Tensor

import rlkit
from experiments.arithmetic import sums

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    torch.manual_seed(0)
    text = " ".join(f"{row['prompt']} It is {row['answer']}." for row in sums("test"))
    ids = transformers.AutoTokenizer.from_pretrained(NAME).encode(text, return_tensors="pt")
    base_model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = peft.get_peft_model(
        copy.deepcopy(base_model), peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    )
    layers = {name: layer for name, layer in model.get_base_model().named_modules() if hasattr(layer, "lora_B")}

    def compute_logprobs(network: torch.nn.Module) -> Tensor:
        return network(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    (before := compute_logprobs(model)).sum().backward()
    torch.set_grad_enabled(False)
    print(f"{'steps':>5} {'rounding':>9} {'fraction of gain kept':>23} {'log-prob error':>18}")
    for steps in (1, 3, 10, 30):
        for layer in layers.values():
            layer.lora_B.default.weight.copy_(steps * 1e-5 * layer.lora_B.default.weight.grad.sign())
        expected = compute_logprobs(model)
        for rounding in ("nearest", "stochastic"):
            for name, layer in layers.items():
                exact = layer.base_layer.weight + layer.get_delta_weight("default")
                merged = (
                    exact.bfloat16()
                    if rounding == "nearest"
                    else rlkit.round_stochastically(exact, rlkit.derive_seed(name))
                )
                base_model.get_parameter(f"{name}.weight").copy_(merged)
            actual = compute_logprobs(base_model)
            fraction = (actual - before).sum() / (expected - before).sum()
            error = (actual - expected).abs().mean()
            print(f"{steps:>5} {rounding:>9} {fraction:>23.2f} {error:>18.4f}")


if __name__ == "__main__":
    main()
