"""The loss and gradient of every training path equal those of the reference implementation."""

import dataclasses
import functools
import math
from types import SimpleNamespace

import internals
import pytest
import torch
from reference import compare_gradients, get_samples, rollout_with_noisy_logprobs
from tiny_models import ARCHITECTURES, IMAGE_ID, VISION_ARCHITECTURES, load_model, write_model
from torch.nn.attention import flex_attention
from training import compute_relative_error, load_saved_weights, read_completions, run_training

import rlkit

DELTA_NET_ARCHITECTURES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
TEXT_ARCHITECTURES = [name for name in ARCHITECTURES if name not in VISION_ARCHITECTURES + DELTA_NET_ARCHITECTURES]
PADDED_ARCHITECTURES = ["bloom", "lfm2"]
PADDED_MESSAGE = "Training on padded batches"


def assert_matches_reference(model_directory, output_directory, rollout=rollout_with_noisy_logprobs, **overrides):
    options = {"reward_funcs": ["tasks:score_with_ties"], "prompts_per_step": 5, "max_logp_difference": 2} | overrides
    run, updates, gradient_error = compare_gradients(model_directory, output_directory, None, rollout, **options)
    assert gradient_error < 1e-4
    expected_losses = torch.tensor([update["loss"] for update in updates]).view(run.step, -1).mean(1).tolist()
    assert [metrics["loss"] for metrics in run.history] == pytest.approx(expected_losses, abs=1e-5, rel=1e-4)
    return run


def rollout_with_placeholders(run, prompts, sampling):
    """Give each group a one-token sample, and a sample that contains image and video placeholders."""
    groups = rlkit.generate(run, prompts, sampling)
    for group in groups:
        for sample, ids in zip(group.samples, ([20], [21, IMAGE_ID, 22, IMAGE_ID + 1, 23, 24]), strict=False):
            sample.ids = ids
            sample.logprobs = None
        for index, sample in enumerate(group.samples):
            sample.reward = float((index - 1) ** 2 + index / 4)  # Online DPO rejects the sample with placeholders
    return groups


# A pack holds the complete batch at 4096 tokens, part of a group at 40, and one sample at 3.
@pytest.mark.parametrize(
    "architecture, micro_batch_tokens",
    [(name, 4096) for name in TEXT_ARCHITECTURES]
    + [("qwen3", 3), ("gemma2", 40), ("gpt2", 40), ("lfm2", 3), ("bloom", 40)],
)
def test_gradient_matches_for_each_architecture(get_tiny_model, tmp_path, capsys, architecture, micro_batch_tokens):
    options = {"micro_batch_tokens": micro_batch_tokens, "beta": 0.1, "temperature": 0.7, "prompts_per_step": 3}
    assert_matches_reference(get_tiny_model(architecture), tmp_path, **options)
    assert (PADDED_MESSAGE in capsys.readouterr().err) == (architecture in PADDED_ARCHITECTURES)


# Every pair of values from the first five columns occurs in at least one row.
@pytest.mark.parametrize(
    "loss_type, scale_rewards, importance_sampling_level, beta, micro_batch_tokens, overrides",
    [
        pytest.param("dapo", "group", "token", 0, 3, {"mask_truncated_completions": True}, marks=pytest.mark.slow),
        ("dapo", "batch", "sequence", 0.2, 40, {"epsilon_high": 0.1}),
        ("dapo", "none", "token", 0.2, 4096, {"missing_eos_penalty": 0.3}),
        ("grpo", "group", "sequence", 0, 40, {"missing_eos_penalty": 0.3}),
        ("grpo", "batch", "token", 0, 4096, {"epsilon_high": 0.1}),
        pytest.param("grpo", "none", "sequence", 0.2, 3, {"mask_truncated_completions": True}, marks=pytest.mark.slow),
        ("dr_grpo", "group", "sequence", 0.2, 4096, {"mask_truncated_completions": True}),
        pytest.param("dr_grpo", "batch", "token", 0.2, 3, {"missing_eos_penalty": 0.3}, marks=pytest.mark.slow),
        ("dr_grpo", "none", "token", 0, 40, {"epsilon_high": 0.1}),
    ],
)
def test_grpo_gradient_matches_for_each_loss_option(
    model_directory, tmp_path, loss_type, scale_rewards, importance_sampling_level, beta, micro_batch_tokens, overrides
):
    run = assert_matches_reference(
        model_directory,
        tmp_path,
        loss_type=loss_type,
        scale_rewards=scale_rewards,
        importance_sampling_level=importance_sampling_level,
        beta=beta,
        micro_batch_tokens=micro_batch_tokens,
        num_iterations=2,
        epsilon=0.05,
        learning_rate=2e-4,
        **overrides,
    )
    if importance_sampling_level == "token":
        assert any(metrics["clip_ratio/region_mean"] > 0 for metrics in run.history)


@pytest.mark.parametrize(
    "architecture, num_generations, loss_type, micro_batch_tokens",
    [
        ("qwen3", 2, "sigmoid", 3),
        ("qwen3", 2, "ipo", 4096),
        ("qwen3", 5, "sigmoid", 4096),
        ("qwen3", 5, "ipo", 60),
        ("lfm2", 3, "sigmoid", 60),
        ("lfm2", 3, "ipo", 3),
    ],
)
def test_online_dpo_gradient_matches(
    get_tiny_model, tmp_path, architecture, num_generations, loss_type, micro_batch_tokens
):
    assert_matches_reference(
        get_tiny_model(architecture),
        tmp_path,
        algorithm="online_dpo",
        loss_type=loss_type,
        num_generations=num_generations,
        micro_batch_tokens=micro_batch_tokens,
        missing_eos_penalty=0.25,
        prompts_per_step=8,
    )


@pytest.mark.parametrize(
    "architecture, algorithm",
    [("qwen3", "grpo"), ("qwen3", "online_dpo"), ("gpt2", "grpo"), ("qwen3_moe", "online_dpo")],
)
def test_lora_gradient_matches(get_tiny_model, tmp_path, architecture, algorithm):
    options = {"algorithm": algorithm, "use_peft": True, "beta": 0.1, "learning_rate": 1e-2}
    assert_matches_reference(get_tiny_model(architecture), tmp_path, **options)


def test_gradient_matches_with_a_logit_filter(model_directory, tmp_path):
    assert_matches_reference(model_directory, tmp_path, top_k=5, temperature=0.7)


def test_gradient_matches_with_gradient_checkpointing(model_directory, tmp_path):
    assert_matches_reference(model_directory, tmp_path, gradient_checkpointing=True)


@pytest.mark.slow
def test_gradient_matches_with_chunked_logits(model_directory, tmp_path):
    options = {"micro_batch_tokens": 1024, "prompts_per_step": 12, "num_generations": 24, "max_steps": 1}
    run = assert_matches_reference(model_directory, tmp_path, **options)
    assert run.history[0]["trained_tokens"] > 512  # a chunk has at most 256 tokens


@pytest.mark.parametrize("architecture", ["qwen3", "bloom"])
def test_gradient_matches_with_masked_tokens(get_tiny_model, tmp_path, architecture):
    def rollout_with_masks(run, prompts, sampling):
        groups = rollout_with_noisy_logprobs(run, prompts, sampling)
        for sample in get_samples(groups):
            sample.mask = [token_id % 3 > 0 for token_id in sample.ids]
        return groups

    assert_matches_reference(get_tiny_model(architecture), tmp_path, rollout_with_masks, loss_type="grpo", beta=0.1)


@pytest.mark.parametrize(
    "architecture, algorithm, micro_batch_tokens",
    [(name, "grpo", 4096) for name in VISION_ARCHITECTURES if name.endswith("_vl")]
    + [("qwen2_vl", "grpo", 3), ("qwen3_vl", "online_dpo", 4096)],
)
def test_vision_gradient_matches_with_sampled_image_placeholders(
    get_tiny_model, tmp_path, capsys, architecture, algorithm, micro_batch_tokens
):
    assert_matches_reference(
        get_tiny_model(architecture),
        tmp_path,
        rollout_with_placeholders,
        algorithm=algorithm,
        micro_batch_tokens=micro_batch_tokens,
        dataset_name="tasks:create_image_rows",
        shuffle_dataset=False,
        prompts_per_step=3,
        num_generations=3,
        beta=0.1,
    )
    trained_samples = [sample for sample in read_completions(tmp_path) if sample["advantage"]]
    image_samples = [sample for sample in trained_samples if IMAGE_ID in sample["prompt_ids"]]
    assert any(IMAGE_ID in sample["completion_ids"][:-1] for sample in image_samples)
    assert PADDED_MESSAGE not in capsys.readouterr().err


@pytest.mark.parametrize(
    "architecture, overrides",
    [
        *[(name, {}) for name in DELTA_NET_ARCHITECTURES],
        pytest.param("qwen3_5_text", {"micro_batch_tokens": 3}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {"algorithm": "online_dpo", "max_steps": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", {"gradient_checkpointing": True}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {"use_peft": True, "beta": 0.1, "max_steps": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {"use_peft": True, "max_steps": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {"dataset_name": "tasks:create_long_rows"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_delta_net_gradient_matches_with_shared_prompts(get_tiny_model, tmp_path, capsys, architecture, overrides):
    options = {"max_steps": 1, "prompts_per_step": 2, "max_logp_difference": None} | overrides
    assert_matches_reference(get_tiny_model(architecture), tmp_path, rollout_with_placeholders, **options)
    assert PADDED_MESSAGE not in capsys.readouterr().err


@pytest.mark.slow
def test_delta_net_shares_prompts_in_bf16(get_tiny_model, tmp_path, capsys):
    options = {"bf16": True, "max_steps": 1, "reward_funcs": ["tasks:score_with_ties"]}
    _, _, gradient_error = compare_gradients(get_tiny_model("qwen3_5_text"), tmp_path, **options)
    assert gradient_error < 0.1
    assert PADDED_MESSAGE not in capsys.readouterr().err


@pytest.mark.slow
def test_delta_net_gradient_matches_on_padded_batches(get_tiny_model, tmp_path, monkeypatch):
    internals.force_padded_layout(monkeypatch)
    options = {"dataset_name": "tasks:create_image_rows", "shuffle_dataset": False, "prompts_per_step": 3}
    assert_matches_reference(get_tiny_model("qwen3_5"), tmp_path, rollout_with_placeholders, max_steps=1, **options)


def test_delta_net_gradient_matches_when_all_samples_have_one_token(get_tiny_model, tmp_path, capsys):
    options = {"max_steps": 1, "max_completion_length": 1, "prompts_per_step": 3}
    run = assert_matches_reference(get_tiny_model("qwen3_5_text"), tmp_path, **options)
    assert run.history[0]["grad_norm"] > 0
    assert PADDED_MESSAGE not in capsys.readouterr().err


@pytest.mark.parametrize(
    "architecture, bidirectional_attention, is_padded",
    [
        ("qwen3_5", None, False),
        ("gemma3", None, True),
        ("gemma4", None, False),
        pytest.param("gemma4", "vision", True, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", None, False, marks=pytest.mark.slow),
    ],
)
def test_gemma_and_qwen3_5_gradients_match_with_images(
    get_tiny_model, tmp_path, capsys, architecture, bidirectional_attention, is_padded
):
    model_directory = get_tiny_model(architecture)
    if bidirectional_attention:
        text_config = ARCHITECTURES[architecture]["text_config"] | {"use_bidirectional_attention": "vision"}
        model_directory = write_model(architecture, tmp_path / "model", text_config=text_config)
    options = {"dataset_name": "tasks:create_image_rows", "shuffle_dataset": False, "max_logp_difference": None}
    options |= {"max_steps": 1, "prompts_per_step": 3, "num_generations": 3}
    assert_matches_reference(model_directory, tmp_path / "run", rollout_with_placeholders, **options)
    assert (PADDED_MESSAGE in capsys.readouterr().err) == is_padded


@pytest.mark.slow
def test_padded_vision_gradient_matches_with_text_only_batches(get_tiny_model, tmp_path, monkeypatch):
    """At 200 tokens, batches differ in size, and text-only batches follow batches with images."""
    internals.force_padded_layout(monkeypatch)
    options = {"dataset_name": "tasks:create_image_rows", "micro_batch_tokens": 200, "prompts_per_step": 6, "beta": 0.1}
    assert_matches_reference(get_tiny_model("qwen3_vl"), tmp_path, **options)


def test_padded_gradient_matches_with_a_negative_pad_token_id(get_tiny_model, tmp_path):
    model_directory = get_tiny_model("bloom")
    model = load_model(model_directory)
    model.config.pad_token_id = -1
    _, _, gradient_error = compare_gradients(model_directory, tmp_path, {"model": model}, max_steps=1)
    assert gradient_error < 1e-4


@pytest.mark.slow
def test_vision_window_attention_uses_one_kernel_call_and_is_restored(get_tiny_model, tmp_path, monkeypatch):
    """A dense implementation replaces the flash attention kernel, which test_gpu.py covers."""
    window_counts = []

    def compute_attention(query, key, value, offsets, key_offsets, max_length, max_keys, dropout, causal, debug, scale):
        lengths = offsets.diff().tolist()
        window_counts.append(len(lengths))
        assert offsets.dtype == torch.int32
        assert max_length == max(lengths)
        assert not dropout
        assert not causal
        mask = torch.block_diag(*(torch.ones(length, length) for length in lengths)).log()
        probabilities = (scale * torch.einsum("qhd,khd->hqk", query, key) + mask).softmax(-1)
        return [torch.einsum("hqk,khd->qhd", probabilities, value)]

    internals.force_flash_attention(monkeypatch)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", compute_attention)
    run = assert_matches_reference(get_tiny_model("qwen2_5_vl"), tmp_path, dataset_name="tasks:create_image_rows")
    assert max(window_counts) > 4
    assert run.model.config.vision_config._attn_implementation == "sdpa"
    assert "rlkit" not in (tmp_path / "config.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_vl"])
def test_compiled_gradient_matches_without_recompilation(get_tiny_model, tmp_path, monkeypatch, architecture):
    """Trace the GPU path on CPU, with FlexAttention's eager kernels, while the pack length grows at every step."""
    rollout_steps = []
    compilation_steps = []
    torch_compile = torch.compile

    def record_compilation(graph, example_inputs):
        compilation_steps.append(len(rollout_steps))
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    def compile_with_recording(function, dynamic=None, **_):
        return torch_compile(function, dynamic=dynamic, backend=record_compilation)

    def rollout_with_growing_groups(run, prompts, sampling):
        rollout_steps.append(run.step)
        return rollout_with_noisy_logprobs(run, prompts, dataclasses.replace(sampling, n=4 + 20 * run.step))

    internals.force_compilation(monkeypatch)
    monkeypatch.setattr(torch, "compile", compile_with_recording)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    model_directory = get_tiny_model(architecture)
    options = {"beta": 0.1, "max_steps": 4, "micro_batch_tokens": 700, "prompts_per_step": 3}
    if architecture in VISION_ARCHITECTURES:
        options["dataset_name"] = "tasks:create_image_rows"

    # The kernels library initializes a global when it is first traced, which invalidates that graph's guards.
    torch._dynamo.reset()
    run_training(model_directory, tmp_path / "warmup", max_steps=1)
    torch._dynamo.reset()
    compilation_steps.clear()
    assert_matches_reference(model_directory, tmp_path / "run", rollout_with_growing_groups, **options)
    assert set(compilation_steps) == {1}


def test_non_finite_gradient_leaves_the_weights_unchanged(model_directory, tmp_path):
    def compute_infinite_loss(lp, pack, config):
        return pack.per_sample(lp * math.inf), {}

    model = load_model(model_directory)
    with pytest.raises(rlkit.RunError, match="gradient at step 1 is not finite"):
        run_training(model_directory, tmp_path, {"model": model, "loss": compute_infinite_loss})
    assert compute_relative_error(model.state_dict(), load_saved_weights(model_directory)) == 0


def test_rounding_error_and_unscored_samples_have_zero_advantage():
    rewards = torch.tensor([[0.1 + 0.2, 0.3, 0.3], [1.0, math.nan, 0.0], [math.nan] * 3], dtype=torch.float64)
    advantages = rlkit.group_advantages(rewards, rlkit.Config()).tolist()
    magnitude = 0.5 / (math.sqrt(0.5) + 1e-4)
    assert advantages[0] == [0, 0, 0]
    assert advantages[1] == pytest.approx([magnitude, 0, -magnitude])
    assert advantages[2] == [0, 0, 0]


@pytest.mark.parametrize("has_kernels_package", [False, True])
def test_reference_delta_rule_bypasses_kernel_dispatch(has_kernels_package):
    """The kernels package replaces transformers' dispatching function with a module whose forward closes over it."""

    def reference():
        return "PyTorch"

    @functools.wraps(reference)
    def func():
        return "fla"

    class KernelModule(torch.nn.Module):
        def forward(self):
            return func()

    modeling = SimpleNamespace(torch_chunk_gated_delta_rule=KernelModule() if has_kernels_package else func)
    assert rlkit.get_reference_delta_rule(modeling)() == "PyTorch"
