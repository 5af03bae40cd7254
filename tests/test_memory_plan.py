"""The memory plan and the per-GPU choices, on meta models of real sizes."""

import functools
import math

import peft
import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, VISION_ARCHITECTURES, load_model

import rlkit
from experiments.bench import workloads
from rlkit import GIB

SHARED_MEMORY_BYTES = {"T4": 65536, "L4": 101376, "A100": 166912, "H100": 232448}


@functools.cache
def create_meta_model(shape_name, use_peft=False):
    model_config = workloads.create_model_config(workloads.SHAPES[shape_name])
    model = rlkit.create_uninitialized_model(model_config, torch.bfloat16, "meta", False)
    if use_peft:
        with torch.device("meta"):
            peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


def estimate_memory(shape_name, config=None, dtype=torch.bfloat16, layout="shared_prefix", has_images=False):
    config = config or rlkit.Config()
    model = create_meta_model(shape_name, config.use_peft)
    return rlkit.estimate_memory(model, config, dtype, layout, layout == "shared_prefix", has_images)


def create_plan(shape_name, free_gib, prompt_length=192, eval_count=0, layout="shared_prefix", **options):
    config = rlkit.Config(**{"max_completion_length": 512, "prompts_per_step": 32} | options)
    prompts = [rlkit.Prompt([1] * prompt_length)]
    hooks = rlkit.Hooks(rlkit.sample_and_score, rlkit.group_advantages, rlkit.grpo_loss)
    shape = rlkit.get_rollout_shape(config, prompts, prompts * eval_count, 2**20, hooks)
    estimate = estimate_memory(shape_name, config, layout=layout, has_images="VL" in shape_name)
    return rlkit.plan_memory(estimate, config, shape, free_gib * GIB, 79 * GIB, config.vllm_mode == "colocate")


def test_sleep_and_checkpointing_are_used_only_when_needed():
    large = create_plan("Qwen3-1.7B", 78)
    assert not large.sleep
    assert not large.checkpoint_activations
    for plan in (create_plan("Qwen3-1.7B", 39), create_plan("Qwen3-1.7B", 15, use_peft=True)):
        assert plan.sleep
        assert plan.pack_tokens >= 704
    assert create_plan("Qwen3-8B", 78, use_peft=True, max_completion_length=8192).pack_tokens >= 8384


@pytest.mark.parametrize("free_gib", [36, 39, 42, 48])
def test_awake_engine_leaves_working_memory(free_gib):
    parameter_count = 1_720_574_976
    plan = create_plan("Qwen3-1.7B", free_gib)
    assert plan.sleep
    assert (14 + 2) * parameter_count + plan.cache_bytes < (free_gib - 4.5) * GIB


@pytest.mark.parametrize("prompt_length, completion_length", [(20, 16), (127, 1), (192, 512), (1000, 65)])
def test_cache_has_a_block_for_every_token_of_every_sample(prompt_length, completion_length):
    plan = create_plan("Qwen3-0.6B", 78, prompt_length, prompts_per_step=8, max_completion_length=completion_length)
    shared_blocks, unshared_tokens = divmod(prompt_length, 64)
    block_count = 8 * (shared_blocks + 8 * math.ceil((unshared_tokens + completion_length) / 64))
    block_bytes = 64 * 28 * 2 * 1024 * 2  # tokens x layers x (key, value) x width x bf16
    assert block_count < plan.cache_bytes / block_bytes <= block_count + 2 * 64


def test_hybrid_cache_holds_every_recurrent_state():
    """vLLM gives Qwen3.5 blocks of 576 tokens for 6 layers, in one attention group and three recurrent groups."""
    plan = create_plan("Qwen3.5-2B", 78, 100, prompts_per_step=8, max_completion_length=256)
    block_bytes = 576 * 6 * 2 * 512 * 2
    assert plan.cache_bytes / block_bytes > 64 * (1 + 3 * 2)


def test_cache_is_sized_for_evaluation():
    options = {"prompts_per_step": 4, "num_generations": 4}
    assert create_plan("Qwen3-1.7B", 78, **options).cache_bytes < 1.5 * GIB
    assert create_plan("Qwen3-1.7B", 78, eval_count=1000, **options).cache_bytes > 6 * GIB


def test_each_tensor_parallel_rank_caches_at_least_one_kv_head():
    text_config = create_meta_model("Qwen2.5-VL-3B").config.get_text_config()  # 2 KV heads
    token_bytes = [rlkit.estimate_cache_bytes(text_config, 2, rank_count)[0] for rank_count in (1, 2, 8)]
    assert token_bytes == [36 * 2 * 256 * 2, 36 * 2 * 128 * 2, 36 * 2 * 128 * 2]


def test_image_patches_are_counted():
    tower = create_meta_model("Qwen2.5-VL-3B").config.vision_config
    without_images = estimate_memory("Qwen2.5-VL-3B").checkpointed_token
    with_images = estimate_memory("Qwen2.5-VL-3B", has_images=True).checkpointed_token
    assert with_images - without_images > tower.spatial_merge_size**2 * tower.depth * tower.hidden_size * 2


def test_fp32_needs_no_separate_master_weights():
    assert estimate_memory("Qwen3-1.7B", dtype=torch.float32).resident == 12 * 1_720_574_976


def test_activations_are_checkpointed_before_packs_get_small():
    plan = create_plan("Qwen2.5-VL-3B", 77.5, 457, prompts_per_step=16, max_completion_length=256)
    assert plan.checkpoint_activations
    assert plan.pack_tokens > 4096
    for plan in (create_plan("Qwen3-1.7B", half_gib / 2) for half_gib in range(69, 158, 4)):
        assert plan.pack_tokens >= 4096 or plan.checkpoint_activations and plan.sleep


def test_padded_layout_gets_smaller_packs():
    padded = create_plan("Qwen3-1.7B", 78, layout="padded")
    assert 4096 <= padded.pack_tokens < create_plan("Qwen3-1.7B", 78).pack_tokens


def test_explicit_options_override_the_plan():
    options = {"vllm_enable_sleep_mode": True, "gradient_checkpointing": True, "micro_batch_tokens": 999}
    plan = create_plan("Qwen3-1.7B", 78, vllm_gpu_memory_utilization=0.3, **options)
    assert plan[:3] == (999, True, True)
    assert plan.engine_bytes == pytest.approx(0.3 * 79 * GIB)


def test_memory_fraction_below_the_model_size_is_refused():
    with pytest.raises(rlkit.RunError, match="vllm_gpu_memory_utilization 0.15 cannot hold the model"):
        create_plan("Qwen3-8B", 78, use_peft=True, vllm_gpu_memory_utilization=0.15)


def test_engine_options_cannot_bypass_the_plan():
    with pytest.raises(ValueError, match="set vllm_enable_sleep_mode directly"):
        rlkit.Config(vllm_engine_kwargs={"enable_sleep_mode": False})


def test_weights_that_stay_gathered_are_counted(monkeypatch):
    monkeypatch.setattr(rlkit, "get_world_size", lambda: 8)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    pack_tokens = {}
    for reshard in ("true", "false"):
        monkeypatch.setenv("FSDP_RESHARD_AFTER_FORWARD", reshard)
        plan = create_plan("Qwen3-8B", 78, vllm_enable_sleep_mode=True, gradient_checkpointing=False)
        pack_tokens[reshard] = plan.pack_tokens
    assert pack_tokens["false"] < pack_tokens["true"] - 2000


def test_engine_never_sleeps_with_max_staleness():
    assert not create_plan("Qwen3-1.7B", 60, max_staleness=2).sleep


def test_run_that_cannot_fit_is_refused_with_applicable_remedies():
    with pytest.raises(rlkit.RunError, match=r"GiB more than the 78.0 GiB free .* use_peft"):
        create_plan("Qwen3-8B", 78)
    with pytest.raises(rlkit.RunError, match="max_staleness: 0") as error:
        create_plan("Qwen3-8B", 30, use_peft=True, max_staleness=2)
    assert "use_peft" not in str(error.value)
    with pytest.raises(rlkit.RunError, match="CUDA_VISIBLE_DEVICES"):
        create_plan("Qwen3-1.7B", 12, vllm_mode="server")


@pytest.mark.parametrize(
    "bf16, capability, expected",
    [
        (None, None, torch.float32),
        (True, None, torch.bfloat16),
        (None, (7, 5), torch.float32),
        (None, (8, 0), torch.bfloat16),
        (False, (9, 0), torch.float32),
        (None, (12, 0), torch.bfloat16),
    ],
)
def test_dtype_follows_compute_capability(bf16, capability, expected):
    assert rlkit.select_dtype_for_capability(bf16, capability) == expected


def test_explicit_bf16_is_refused_on_a_t4():
    with pytest.raises(rlkit.RunError, match="compute capability 8.0"):
        rlkit.select_dtype_for_capability(True, (7, 5))


@pytest.mark.parametrize(
    "gpu, head_dim, dtype, forward_size, backward_size",
    [
        ("H100", 256, torch.bfloat16, None, None),
        ("A100", 256, torch.bfloat16, None, None),
        ("L4", 128, torch.bfloat16, None, None),
        ("L4", 256, torch.bfloat16, None, 32),
        ("L4", 512, torch.bfloat16, 32, 16),
        ("T4", 128, torch.float32, 32, None),
    ],
)
def test_attention_tiles_shrink_only_where_defaults_do_not_fit(gpu, head_dim, dtype, forward_size, backward_size):
    tiles = rlkit.select_attention_tiles(SHARED_MEMORY_BYTES[gpu], head_dim, dtype)
    assert {tiles.get(f"fwd_BLOCK_{axis}") for axis in "MN"} == {forward_size}
    assert {tiles.get(f"bwd_BLOCK_{axis}") for axis in ("M1", "N1", "M2", "N2")} == {backward_size}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_memory_estimate_is_positive_for_each_architecture(get_tiny_model, architecture):
    model = load_model(get_tiny_model(architecture))
    has_images = architecture in VISION_ARCHITECTURES
    assert min(rlkit.estimate_memory(model, rlkit.Config(), torch.bfloat16, "shared_prefix", True, has_images)) > 0


def test_head_dim_is_the_maximum_over_layers():
    assert rlkit.get_max_head_dim(transformers.Gemma4TextConfig(head_dim=256, global_head_dim=512)) == 512


def test_flex_attention_is_disabled_if_no_tile_fits():
    assert rlkit.select_attention_tiles(SHARED_MEMORY_BYTES["T4"], 256, torch.float32) is None


@pytest.mark.parametrize("architecture", [name for name in VISION_ARCHITECTURES if name.endswith("_vl")])
def test_qwen_vl_decoders_are_compiled_on_a_gpu(get_tiny_model, monkeypatch, architecture):
    monkeypatch.setattr(rlkit, "get_shared_memory_bytes", lambda device: SHARED_MEMORY_BYTES["H100"])
    policy = rlkit.Policy(load_model(get_tiny_model(architecture)), None, rlkit.Config(), torch.device("cpu"), print)
    assert policy.get_attention_tiles() == {}
