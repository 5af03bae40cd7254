"""Time Unsloth's GRPO with LoRA rank 32, on a workload that `python -m experiments.bench` has written.

    python -m experiments.bench.unsloth_trainer math --micro_batch 64

It is a separate program because Unsloth must be imported first, and requires an older TRL. The settings are its fastest
known: vLLM keeps a quarter of the GPU and never sleeps, activations are kept, and AdamW is torch's fused one.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import Any

RANK = 32
WARM_UP = 3  # it still compiles kernels in step 3
LINEAR_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def measure_steps(name: str, micro_batch: int, steps: int) -> dict[str, Any]:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", VLLM_NO_USAGE_STATS="1", UNSLOTH_VLLM_STANDBY="0")
    from unsloth import FastLanguageModel  # isort: skip
    import datasets
    import torch
    import transformers
    import trl

    from experiments.bench import workloads

    workload = workloads.WORKLOADS[name]
    end_times: list[float] = []
    generation_times: list[float] = []
    sample_count = workload.prompts_per_step * workload.num_generations
    model, tokenizer = FastLanguageModel.from_pretrained(
        os.path.abspath(workload.model_name),
        max_seq_length=workload.max_length,
        dtype=torch.bfloat16,
        load_in_4bit=False,
        fast_inference=True,
        max_lora_rank=RANK,
        use_gradient_checkpointing=False,
        gpu_memory_utilization=0.25,
        max_num_batched_tokens=8192,
        max_num_seqs=sample_count + 8,  # it reads exactly 256 as "choose for me", and chooses fewer
    )
    adapter = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": LINEAR_MODULES, "use_gradient_checkpointing": False}
    model = FastLanguageModel.get_peft_model(model, **adapter)
    config = trl.GRPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=sample_count // micro_batch,
        max_steps=steps,
        num_generations=workload.num_generations,
        max_completion_length=workload.max_completion_length,
        beta=workload.beta,
        seed=42,
        learning_rate=workloads.LEARNING_RATE,
        use_vllm=True,
        generation_kwargs={"detokenize": False},
        bf16=True,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        output_dir="unsloth",
        report_to="none",
        disable_tqdm=True,
    )

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            end_times.append(time.time())

    data = datasets.Dataset.from_json(f"{name}.jsonl")
    reward = getattr(workloads, workload.reward_name)
    trainer = trl.GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=config,
        reward_funcs=reward,
        train_dataset=data,
        callbacks=[StepTimer()],
    )
    generate = trainer.vllm_generation.generate

    def generate_and_time(*arguments: Any, **options: Any) -> Any:
        start = time.time()
        result = generate(*arguments, **options)
        generation_times.append(time.time() - start)
        return result

    trainer.vllm_generation.generate = generate_and_time
    trainer.train()
    lengths = [log["completions/mean_length"] for log in trainer.state.log_history if "completions/mean_length" in log]
    durations = [round(end - begin, 3) for begin, end in itertools.pairwise(end_times[WARM_UP - 1 :])]
    result = {
        "entry": f"{name}:unsloth,micro_batch={micro_batch}",
        "step_s": statistics.mean(durations),
        "each_step_s": durations,
    }
    result |= {
        "generate_s": statistics.mean(generation_times[WARM_UP:]),
        "mean_length": statistics.mean(lengths[WARM_UP:]),
    }
    return result | {"machine": torch.cuda.get_device_name(), "unsloth": version("unsloth"), "trl": trl.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--micro_batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=7, help=f"with {WARM_UP} of warm-up")
    parser.add_argument("--directory", type=Path, default=Path("runs/bench"), help="the benchmark's directory")
    args = parser.parse_args()
    with chdir(args.directory), open("results.jsonl", "a") as file:  # Unsloth writes code into the working directory
        line = json.dumps(measure_steps(args.workload, args.micro_batch, args.steps))
        print(line, file=file)
        print(line)


if __name__ == "__main__":
    main()
