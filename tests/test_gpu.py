"""Behavior that needs a GPU: compiled kernels, bf16, and an engine that discards its weights in sleep."""

import gc
import os
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest
import torch
from processes import launch_with_accelerate
from reference import compare_gradients, compute_logprobs, rollout_with_noisy_logprobs
from tasks import create_image_rows, encode_png
from tiny_models import BOS_ID, EOS_ID, VISION_ARCHITECTURES, WORDS, create_tokenizer, load_model, write_model
from training import LOGPROB_DIFFERENCE, assert_generator_tracks_trainer, get_options, read_jsonl, run_training
from vllm_engines import assert_preempts_and_decodes_several_steps, count_unfinished_requests, start_generator

import rlkit
from experiments.bench import workloads

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")]
ENGINE_OPTIONS = {
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},  # CUDA graphs, without torch.compile
    "mm_encoder_attn_backend": "TORCH_SDPA",
    "gdn_prefill_backend": "triton",
}
SLEEP_OPTIONS = {"vllm_engine_kwargs": ENGINE_OPTIONS, "vllm_enable_sleep_mode": True}
GRADIENT_OPTIONS = {
    "reward_funcs": ["tasks:score_with_ties"],
    "prompts_per_step": 5,
    "max_logp_difference": 2,
    "use_vllm": False,
    "micro_batch_tokens": 900,
}
LONG_SAMPLES = {"dataset_name": "tasks:create_long_rows", "max_completion_length": 40, "num_generations": 8}
T4_SHARED_MEMORY_BYTES = 65536
L4_SHARED_MEMORY_BYTES = 101376


def create_reversal_rows(split):
    rng = random.Random(split)
    sequences = [rng.choices(WORDS[:20], k=3) for _ in range(256 if split == "test" else 4096)]
    return [{"prompt": " ".join(words), "answer": " ".join(reversed(words))} for words in sequences]


def score_exact_match(completions, answer):
    return [float(text == expected) for text, expected in zip(completions, answer, strict=True)]


def write_partly_trained_model(directory):
    """Supervised training on reversals in which a third of the words are random."""
    write_model("qwen3", directory, hidden_size=128, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    model = load_model(directory).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(250):
        words, noise = torch.randint(11, 31, (2, 128, 3), device="cuda")
        answer = torch.where(torch.rand(128, 3, device="cuda") < 0.33, noise, words.flip(1))
        ids = torch.cat([words.new_full((128, 1), BOS_ID), words, answer, words.new_full((128, 1), EOS_ID)], 1)
        model(input_ids=ids, labels=ids.masked_fill(torch.arange(8, device="cuda") < 4, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return str(directory)


def compute_gradient_error(model_directory, output_directory, **overrides):
    options = GRADIENT_OPTIONS | overrides
    run, _, error = compare_gradients(model_directory, output_directory, None, rollout_with_noisy_logprobs, **options)
    print(f"FIGURE gradient error {error:.2g}")
    return run, error


@pytest.mark.parametrize("sleep", [False, True])
def test_model_learns_and_reloads_with_the_same_reward(tmp_path, sleep):
    task = {"dataset_name": "test_gpu:create_reversal_rows", "reward_funcs": ["test_gpu:score_exact_match"]}
    task |= {"eval_strategy": "steps", "num_generations_eval": 4, "max_completion_length": 6}
    task |= {"vllm_engine_kwargs": ENGINE_OPTIONS, "vllm_enable_sleep_mode": sleep}
    options = {"prompts_per_step": 32, "num_generations": 8, "learning_rate": 1e-4, "max_steps": 30}
    run = run_training(write_partly_trained_model(tmp_path / "initial"), tmp_path / "run", **task, **options)
    reloaded = run_training(str(tmp_path / "run"), tmp_path / "reloaded", **task, max_steps=0)
    initial_reward = run.evaluations[0]["eval_reward"]
    final_reward = run.evaluations[-1]["eval_reward"]
    print(f"FIGURE {sleep=} {initial_reward=:.3f} {final_reward=:.3f}")
    assert run.policy.dtype == torch.bfloat16
    assert final_reward >= initial_reward + 0.3
    assert reloaded.evaluations[0]["eval_reward"] == pytest.approx(final_reward, abs=0.01)


@pytest.mark.parametrize(
    "architecture, head_dim, bf16, shared_memory_bytes",
    [
        ("qwen3", 32, True, None),
        ("gemma2", 256, True, None),
        ("gemma2", 256, True, L4_SHARED_MEMORY_BYTES),
        ("qwen3", 128, False, T4_SHARED_MEMORY_BYTES),
    ],
)
def test_compiled_gradient_matches_reference(
    get_tiny_model, tmp_path, monkeypatch, architecture, head_dim, bf16, shared_memory_bytes
):
    """Where the shared memory is given, the run uses the dtype and tiles of that GPU."""
    if shared_memory_bytes:
        monkeypatch.setattr(rlkit, "get_shared_memory_bytes", lambda device: shared_memory_bytes)
    overrides = {"query_pre_attn_scalar": head_dim} if architecture == "gemma2" else {}
    model_directory = get_tiny_model(architecture, head_dim=head_dim, **overrides)
    run, error = compute_gradient_error(
        model_directory, tmp_path, **LONG_SAMPLES, bf16=bf16, gradient_checkpointing=not bf16
    )
    assert run.policy.is_compiled
    assert error < (0.03 if bf16 else 1e-3)


def test_padded_gradient_matches_reference(get_tiny_model, tmp_path):
    run, error = compute_gradient_error(get_tiny_model("lfm2"), tmp_path, **LONG_SAMPLES)
    assert run.policy.layout == "padded"
    assert error < 0.03


@pytest.mark.parametrize("architecture", [name for name in VISION_ARCHITECTURES if name.endswith("_vl")])
def test_compiled_gradient_with_images_matches_reference(get_tiny_model, tmp_path, architecture):
    options = {"dataset_name": "tasks:create_image_rows", "prompts_per_step": 12}
    with mock.patch.object(rlkit, "run_window_attention", wraps=rlkit.run_window_attention) as window_attention:
        run, error = compute_gradient_error(get_tiny_model(architecture), tmp_path, **options)
    assert run.policy.is_compiled
    assert window_attention.called == (architecture == "qwen2_5_vl")
    assert error < 0.03


@pytest.mark.parametrize("lengths", [[5], [64, 64, 64], [64, 16, 64, 8, 48, 1, 300]])
def test_window_attention_matches_block_diagonal_attention(lengths):
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 2, sum(lengths), 80, device="cuda").bfloat16().float().requires_grad_()
    offsets = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    weights = torch.randn(1, sum(lengths), 2, 80).cuda()
    options = {"cu_seq_lens_q": offsets, "max_length_q": max(lengths), "scaling": 0.2}
    actual, _ = rlkit.run_window_attention(None, *qkv.bfloat16(), **options)
    mask = torch.block_diag(*(torch.ones(length, length) for length in lengths)).log().cuda()
    expected = ((0.2 * qkv[0] @ qkv[1].mT + mask).softmax(-1) @ qkv[2]).transpose(1, 2)
    (actual_gradient,) = torch.autograd.grad((actual * weights).sum(), qkv)
    (expected_gradient,) = torch.autograd.grad((expected * weights).sum(), qkv)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert (actual_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()


@pytest.mark.parametrize("architecture, use_peft", [("qwen3", True), ("qwen3_moe", False), ("qwen2_5_vl", False)])
def test_generator_tracks_trainer_across_sleep(get_tiny_model, tmp_path, architecture, use_peft):
    options = {"use_peft": use_peft, "max_steps": 8, "learning_rate": 3e-3}
    if architecture in VISION_ARCHITECTURES:
        options["dataset_name"] = "tasks:create_image_rows"
    run = run_training(get_tiny_model(architecture), tmp_path, **SLEEP_OPTIONS, **options)
    assert run.policy.layout == "shared_prefix"
    assert_generator_tracks_trainer(run, get_tiny_model(architecture))


@pytest.fixture
def hybrid_options(tmp_path):
    """A tiny Qwen3.5 with the real head sizes. Its state decays slowly, so that completions depend on their prompt."""
    with use_reference_delta_rule():
        workloads.write_workload("tiny-hybrid", tmp_path)
    options = workloads.get_options("tiny-hybrid", tmp_path) | {"learning_rate": 1e-4}
    model = load_model(options["model_name_or_path"])
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-3)
    model.save_pretrained(options["model_name_or_path"])
    return options


def use_reference_delta_rule():
    """Make transformers' own forward pass use its PyTorch delta rule, even if fla is installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    reference = rlkit.get_reference_delta_rule(modeling_qwen3_5)
    return mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", reference)


def test_qwen3_5_trains_with_colocated_vllm_and_matches_reference(hybrid_options, tmp_path, capfd):
    options = hybrid_options | {"vllm_engine_kwargs": ENGINE_OPTIONS}
    with use_reference_delta_rule():
        run, _, error = compare_gradients(options["model_name_or_path"], tmp_path / "run", **options)
    assert "queued" not in capfd.readouterr().err
    print(f"FIGURE gradient error {error:.2g}, {[metrics[LOGPROB_DIFFERENCE] for metrics in run.history]}")
    assert run.policy.layout == "shared_prefix"
    assert run.policy.is_compiled
    assert run.weight_sync.sent_checksums == run.weight_sync.loaded_checksums
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < 0.05
    assert error < 0.03


def test_engine_restores_compiler_cache_variables(model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    options = {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.02, "max_num_seqs": 8}
    rlkit.VllmGenerator(model_directory, torch.bfloat16, **options).close()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path)
    assert "TRITON_CACHE_DIR" not in os.environ


def assert_patches_leave_samples_unchanged(model_directory, monkeypatch, image_prompts=(), **overrides):
    """Samples cross a cache block's end at different steps. A second turn continues from their cached states."""

    def generate_two_turns():
        generator.reset_prefix_cache()
        groups = generator.sample([*image_prompts, *prompts], sampling, lambda: None)
        next_prompts = [
            replace(prompt, ids=prompt.ids + samples[0].ids)
            for prompt, samples in zip(prompts, groups[len(image_prompts) :], strict=True)
        ]
        groups += generator.sample(next_prompts, sampling, lambda: None)
        return [sample for samples in groups for sample in samples]

    monkeypatch.setattr(rlkit, "TESTED_VLLM_VERSIONS", ())
    options = ENGINE_OPTIONS | {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.02, "max_num_seqs": 32}
    options["attention_config"] = {"flash_attn_max_num_splits_for_cuda_graph": 1}  # a fixed order of summation
    generator = rlkit.VllmGenerator(model_directory, torch.bfloat16, max_model_len=1000, **options | overrides)
    with closing(generator), ExitStack() as cleanup:
        rng = random.Random(0)
        block_size = generator.llm.llm_engine.vllm_config.cache_config.block_size
        prompts = [rlkit.Prompt(rng.choices(range(11, 50), k=block_size - x), seed=10 * x) for x in (3, 9, 13)]
        sampling = rlkit.Sampling(n=3, max_tokens=70, temperature=0.8, repetition_penalty=1.1)
        expected = generate_two_turns()
        rlkit.patch_vllm_for_speed(generator.llm, cleanup)
        with mock.patch.object(rlkit, "advance_decode_inputs", wraps=rlkit.advance_decode_inputs) as advance:
            actual = generate_two_turns()
        was_replayed = advance.called
        advance.reset_mock()  # it refers to the engine
    assert [sample.ids for sample in actual] == [sample.ids for sample in expected]
    differences = np.array(
        [np.abs(np.subtract(x.logprobs, y.logprobs)).max() for x, y in zip(actual, expected, strict=True)]
    )
    next_turn_count = len(prompts) * sampling.n
    assert differences[:-next_turn_count].max() < 1e-4
    assert differences[-next_turn_count:].max() < 0.03  # bf16 rounding, if the cache hits differ
    return was_replayed


@pytest.mark.parametrize("architecture, backend", [("qwen3", "FLASH_ATTN"), ("gemma2", "TRITON_ATTN")])
def test_speed_patches_leave_samples_unchanged(get_tiny_model, monkeypatch, architecture, backend):
    assert assert_patches_leave_samples_unchanged(get_tiny_model(architecture), monkeypatch, attention_backend=backend)


def test_speed_patches_leave_samples_with_images_unchanged(get_tiny_model, monkeypatch):
    model_directory = get_tiny_model("qwen3_vl")
    _, processor = rlkit.load_config_and_processor(model_directory, False)
    images = [encode_png(image) for image in create_image_rows()[0]["images"]]
    prompt = rlkit.Prompt([], 5, images, "<bos> <|vision_start|><|image_pad|><|vision_end|> w1 w2")
    prompt.ids = rlkit.process_images(processor, [prompt])["input_ids"][0].tolist()
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}}
    assert assert_patches_leave_samples_unchanged(model_directory, monkeypatch, [prompt], **options)


def test_speed_patches_leave_recurrent_states_unchanged(hybrid_options, monkeypatch):
    options = {"limit_mm_per_prompt": {"image": 1, "video": 0}}
    was_replayed = assert_patches_leave_samples_unchanged(hybrid_options["model_name_or_path"], monkeypatch, **options)
    assert was_replayed or version("vllm").startswith("0.26.")  # it uses its V1 model runner for hybrid models


def test_multi_step_decoding_is_exact_with_preemption_and_stops(model_directory):
    """The cache holds 768 tokens, and the 48 samples need more than twice as many."""
    model = load_model(model_directory).cuda().requires_grad_(False)
    prompts = [rlkit.Prompt([BOS_ID, *range(11, 14 + 9 * index)], seed=100 * index) for index in range(3)]
    options = {"num_gpu_blocks_override": 48, "block_size": 16, "max_model_len": 172, "gpu_memory_utilization": 0.02}
    options |= ENGINE_OPTIONS | {"enforce_eager": False, "max_num_seqs": 64}
    with closing(start_generator(model_directory, torch.bfloat16, **options)) as generator:
        generator.load("first", [(name, x.bfloat16()) for name, x in model.named_parameters()])
        with assert_preempts_and_decodes_several_steps(generator):
            groups = generator.sample(prompts, rlkit.Sampling(16, 150, stop_ids=[EOS_ID]), lambda: None)
        (stopped,) = generator.sample(prompts[:1], rlkit.Sampling(16, 100, stop=[WORDS[15]]), lambda: None)
    for prompt, samples in zip(prompts, groups, strict=True):
        for sample in samples:
            assert EOS_ID not in sample.ids[:-1]
            assert sample.ids[-1] == EOS_ID or len(sample.ids) == 150
            expected = compute_logprobs(model, None, prompt, sample.ids, 1.0)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=0.1)
    stop_id = create_tokenizer().convert_tokens_to_ids(WORDS[15])
    assert any(sample.ids[-1] == stop_id for sample in stopped)
    assert not any(stop_id in sample.ids[:-1] for sample in stopped)


def test_prefetched_requests_continue_after_a_sync(model_directory, tmp_path):
    """The learning rate is small, because the log-prob difference includes the stale samples."""
    unfinished_counts = []
    original_load = rlkit.VllmGenerator.load

    def count_and_load(generator, version, weights):
        unfinished_counts.append(count_unfinished_requests(generator))
        return original_load(generator, version, weights)

    options = {"max_staleness": 2, "max_steps": 6, "learning_rate": 1e-6, "max_completion_length": 120}
    with (
        mock.patch.object(rlkit.VllmGenerator, "load", count_and_load),
        mock.patch.object(rlkit, "merge_decode_outputs", wraps=rlkit.merge_decode_outputs) as merge,
    ):
        run = run_training(model_directory, tmp_path, **options, vllm_engine_kwargs=ENGINE_OPTIONS)
    assert merge.called
    assert max(unfinished_counts) > 0
    assert [metrics["staleness"] for metrics in run.history] == [0, 1, 2, 2, 2, 2]
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < 0.05


def test_fsdp_trains_and_resumes(model_directory, tmp_path):
    options = get_options(model_directory, tmp_path / "run", **SLEEP_OPTIONS, beta=0.1)
    options |= {"save_strategy": "steps", "resume_from_checkpoint": True}
    for max_steps in (2, 4):
        arguments = (options | {"max_steps": max_steps}, tmp_path, "tests/fault_injection_trainer.py")
        with launch_with_accelerate("zero3", 1, *arguments) as trainer:
            assert "world 1 sharded True" in trainer.wait_for_exit()
    history = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert "Resuming" in trainer.output
    assert [metrics["step"] for metrics in history] == [1, 2, 3, 4]
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in history) < 0.05
    assert history[0]["kl"] < 1e-3 < history[2]["kl"]


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_three_runs_release_pytorch_memory(model_directory, tmp_path, enforce_eager):
    reserved_gib = []
    options = {"vllm_engine_kwargs": {"enforce_eager": enforce_eager, "kv_cache_memory_bytes": 2**30}}
    for index in range(3):
        arguments = {"model": load_model(model_directory)}
        run_training(model_directory, tmp_path / str(index), arguments, **options, vllm_enable_sleep_mode=index == 1)
        reserved_gib.append(torch.cuda.memory_reserved() / rlkit.GIB)
    print(f"FIGURE {reserved_gib=}")
    assert max(reserved_gib) < 0.5


def get_driver_gib():
    """Return this process's GPU memory. In a container, NVML lists host pids, so all processes are counted."""
    import pynvml

    gc.collect()
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()  # also creates the context that NVML lists
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    used_bytes = {process.pid: process.usedGpuMemory for process in processes}
    return used_bytes.get(os.getpid(), total_bytes - free_bytes) / rlkit.GIB


def test_three_runs_release_driver_memory(tmp_path, monkeypatch):
    """The driver's count includes CUDA graphs and a sleeping engine. The model is two layers of Qwen3-1.7B."""
    monkeypatch.setattr(rlkit.Checkpointer, "save_final_model", lambda self: None)
    monkeypatch.setitem(workloads.SHAPES, "Qwen3-1.7B", workloads.SHAPES["Qwen3-1.7B"]._replace(layer_count=2))
    workloads.write_workload("math", tmp_path)
    options = workloads.get_options("math", tmp_path)
    options |= {"max_steps": 1, "micro_batch_tokens": 4096, "save_strategy": "no"}
    used_gib = [get_driver_gib()]
    for index, sleep in enumerate([False, True, False]):
        rlkit.train(rlkit.Config(**options, output_dir=str(tmp_path / str(index)), vllm_enable_sleep_mode=sleep))
        used_gib.append(get_driver_gib())
    print(f"FIGURE {used_gib=}")
    assert used_gib[1] - used_gib[0] < 1  # the first run loads kernels, which stay
    assert max(used_gib[1:]) - used_gib[1] < 0.25
