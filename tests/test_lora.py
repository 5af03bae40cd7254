"""LoRA: merging for generation, saving, and continuing an adapter."""

import json
import re
import shutil

import peft
import pytest
import torch
from tiny_models import BOS_ID, CHAT_TEMPLATE, VISION_ARCHITECTURES, VOCABULARY, load_model
from training import compute_relative_error, load_saved_weights, run_training

import rlkit


@pytest.mark.parametrize("bf16", [pytest.param(False, marks=pytest.mark.slow), True])
def test_base_weights_are_bit_identical_after_100_syncs(model_directory, tmp_path, bf16):
    options = {"use_peft": True, "bf16": bf16, "prompts_per_step": 1, "max_completion_length": 3, "max_steps": 100}
    run = run_training(model_directory, tmp_path, {"model": load_model(model_directory)}, **options)
    ids = torch.tensor([[BOS_ID, 12, 13]])
    saved_logits = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert torch.allclose(saved_logits, run.model(ids).logits, atol=1e-6)
    assert not torch.allclose(saved_logits, load_model(model_directory)(ids).logits, atol=0.1)
    base_weights = run.model.unload().state_dict()
    assert all(base_weights[name].equal(tensor) for name, tensor in load_saved_weights(model_directory).items())


def test_continued_adapter_is_the_kl_reference_and_keeps_its_chat_template(model_directory, tmp_path):
    adapter_directory = tmp_path / "adapter"
    run_training(model_directory, adapter_directory, use_peft=True, learning_rate=1e-2)
    (adapter_directory / "chat_template.jinja").write_text("w40 " + CHAT_TEMPLATE)
    run = run_training(str(adapter_directory), tmp_path / "continued", beta=0.1, system_prompt="w1")
    assert run.history[0]["kl"] == 0
    assert run.history[1]["kl"] > 0
    assert run.train_prompts[0].ids[0] == VOCABULARY.index("w40")
    assert 0 < compute_relative_error(load_saved_weights(run.output_dir), load_saved_weights(adapter_directory)) < 0.1


def test_dora_adapter_is_rejected(model_directory, tmp_path):
    model = peft.get_peft_model(load_model(model_directory), peft.LoraConfig(use_dora=True, target_modules=["q_proj"]))
    with pytest.raises(rlkit.RunError, match="one plain LoRA adapter"):
        run_training(model_directory, tmp_path, {"model": model})


def test_quantized_model_is_rejected(model_directory, tmp_path):
    config_path = shutil.copytree(model_directory, tmp_path / "model") / "config.json"
    model_config = json.loads(config_path.read_text()) | {"quantization_config": {"quant_method": "awq"}}
    config_path.write_text(json.dumps(model_config))
    with pytest.raises(rlkit.RunError, match="is quantized"):
        run_training(str(config_path.parent), tmp_path / "run", use_peft=True)


PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    "architecture, targets, adapted_module, unadapted_module",
    [
        ("qwen3_moe", PROJECTIONS, "self_attn.o_proj", "experts.gate_up_proj"),
        ("qwen2_5_vl", ["all-linear"], "attn.qkv", "patch_embed.proj"),
        pytest.param("qwen3_moe", ["all-linear"], "self_attn.o_proj", "experts.down_proj", marks=pytest.mark.slow),
        pytest.param("qwen2_5_vl", PROJECTIONS, "mlp.up_proj", "attn.qkv", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", PROJECTIONS, "shared_expert.up_proj", "in_proj_qkv", marks=pytest.mark.slow),
        pytest.param("qwen3_5", ["all-linear"], "in_proj_qkv", "conv1d", marks=pytest.mark.slow),
        pytest.param("gemma3", PROJECTIONS, "mlp.up_proj", "mlp.fc1", marks=pytest.mark.slow),
        pytest.param("gemma4", PROJECTIONS, "mlp.up_proj", "input_proj", marks=pytest.mark.slow),
        pytest.param("gemma4", ["all-linear"], "mlp.up_proj", "embed_tokens", marks=pytest.mark.slow),
    ],
)
def test_target_modules_train_and_are_reported(
    get_tiny_model, tmp_path, capsys, architecture, targets, adapted_module, unadapted_module
):
    dataset_name = "tasks:create_image_rows" if architecture in VISION_ARCHITECTURES else "tasks:create_rows"
    options = {"use_peft": True, "lora_target_modules": targets, "max_completion_length": 4, "learning_rate": 1e-2}
    run_training(get_tiny_model(architecture), tmp_path, dataset_name=dataset_name, **options)
    output = capsys.readouterr().err
    assert adapted_module in re.search("LoRA adapts: .*", output)[0]
    assert unadapted_module in re.search("LoRA does not adapt: .*", output)[0]
    weights = load_saved_weights(tmp_path)
    assert any(tensor.any() for name, tensor in weights.items() if f"{adapted_module}.lora_B" in name)
    assert not any(unadapted_module in name for name in weights)


@pytest.mark.parametrize("target, message", [("q_prj", "Did you mean 'q_proj'"), ("up_proj", "only fused expert")])
def test_target_without_a_linear_layer_is_rejected(get_tiny_model, tmp_path, target, message):
    with pytest.raises(rlkit.RunError, match=message):
        run_training(get_tiny_model("qwen3_moe"), tmp_path, use_peft=True, lora_target_modules=[target])
