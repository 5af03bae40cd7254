"""Tests that start their own vLLM engine in this process: architectures, options and global state."""

import copy
import os
import random
from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from tasks import create_image_rows
from tiny_models import ARCHITECTURES, EOS_ID, VISION_ARCHITECTURES, load_model, write_model
from training import VLLM_OPTIONS, assert_generator_tracks_trainer, load_saved_weights, requires_vllm, run_training
from vllm_engines import (
    assert_exact_checksums,
    assert_prefetched_requests_continue,
    discard_weight_updates,
    start_generator,
)

import rlkit

pytestmark = [pytest.mark.vllm, requires_vllm]


@pytest.mark.parametrize(
    "architecture, options",
    [
        ("llama", {"use_peft": True, "vllm_max_model_length": 100}),
        ("gpt2", {}),
        ("qwen2_5_vl", {"dataset_name": "tasks:create_image_rows"}),
    ],
)
def test_colocated_engine_tracks_trainer(get_tiny_model, tmp_path, architecture, options):
    model_directory = get_tiny_model(architecture)
    with assert_exact_checksums(rlkit.VllmGenerator):
        run = run_training(model_directory, tmp_path, **VLLM_OPTIONS, **options, max_steps=5, learning_rate=3e-3)
    assert_generator_tracks_trainer(run, model_directory)


def test_prefetched_image_requests_continue_after_a_sync(get_tiny_model, tmp_path):
    model_directory = get_tiny_model("qwen2_5_vl")
    generator = start_generator(model_directory, limit_mm_per_prompt={"image": 2, "video": 0})
    assert_prefetched_requests_continue(generator, model_directory, tmp_path, "tasks:create_image_rows")


def test_queued_sample_finds_its_encoded_image_after_a_sync(get_tiny_model):
    model_directory = get_tiny_model("qwen2_5_vl")
    weights = rlkit.get_named_weights(load_model(model_directory))
    processor = transformers.AutoProcessor.from_pretrained(model_directory)
    row = create_image_rows()[0] | {"prompt": [{"role": "user", "content": "w1"}]}
    split = rlkit.DatasetSplit("images", [row], sources=[])
    prompts = rlkit.tokenize_prompts(split, processor, {}, 500, lambda: None)
    assert prompts[0].images
    sampling = rlkit.Sampling(2, 8)
    options = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "max_num_seqs": 1, "enable_prefix_caching": False}
    with closing(start_generator(model_directory, **options)) as generator:
        generator.load("first", weights.items())
        generator.start(prompts, sampling, lambda: None)
        generator.step_engine(lambda: None)
        generator.load("second", weights.items())
        (samples,) = generator.sample(prompts, sampling, lambda: None)
    assert [len(sample.ids) == 8 or sample.ids[-1] == EOS_ID for sample in samples] == [True, True]


def test_discarded_bf16_update_fails_the_checksums(model_directory, tmp_path):
    """At this learning rate, few bf16 values change in one step."""
    generator = start_generator(model_directory, torch.bfloat16)
    with discard_weight_updates(generator), pytest.raises(rlkit.RunError, match="sync failed after step 1"):
        run_training(model_directory, tmp_path, {"generator": generator}, bf16=True, learning_rate=1e-6)


def get_rng_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_startup_preserves_global_state_and_listens_only_on_loopback(model_directory, request):
    import vllm  # noqa: F401

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_float32_matmul_precision("high")
    torch.set_num_threads(3)
    rng_states = get_rng_states()
    with torch._dynamo.config.patch(recompile_limit=99), closing(start_generator(model_directory)):
        assert torch._dynamo.config.recompile_limit == 99
        assert get_rng_states() == rng_states
        assert torch.get_float32_matmul_precision() == "high"
        connections = psutil.Process().net_connections()
        addresses = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
        assert addresses <= {"127.0.0.1", "::1"}
    assert torch.get_num_threads() == 3
    assert not dist.is_initialized()


def test_engine_preserves_fp32_precision_and_the_process_group(model_directory, request):
    """After fp32_precision is set, torch.get_float32_matmul_precision raises."""
    matmul_backend = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul_backend, "fp32_precision", matmul_backend.fp32_precision))
    matmul_backend.fp32_precision = "tf32"
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    request.addfinalizer(dist.destroy_process_group)
    start_generator(model_directory).close()
    assert matmul_backend.fp32_precision == "tf32"
    assert dist.is_initialized()
    values = [None]
    dist.all_gather_object(values, "value")
    assert values == ["value"]


def test_untested_version_warns_and_trains_without_speed_patches(model_directory, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    monkeypatch.setattr(rlkit, "patch_vllm_for_speed", lambda *_: pytest.fail("the speed patches were applied"))
    run = run_training(model_directory, tmp_path, **VLLM_OPTIONS, max_steps=5, learning_rate=3e-3)
    assert "vLLM 0.99.0 is untested" in capfd.readouterr().err
    assert_generator_tracks_trainer(run, model_directory)


def test_qwen3_5_starts_and_syncs(tmp_path, monkeypatch):
    """vLLM registers its own config class for this architecture. Its CPU build cannot generate with it."""
    options = copy.deepcopy(ARCHITECTURES["qwen3_vl"])
    del options["vision_config"]["deepstack_visual_indexes"]
    options["text_config"] |= {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    options["text_config"]["rope_parameters"] |= {"partial_rotary_factor": 1.0}
    monkeypatch.setitem(ARCHITECTURES, "qwen3_5", options)
    monkeypatch.setattr("tiny_models.VISION_ARCHITECTURES", [*VISION_ARCHITECTURES, "qwen3_5"])
    model_directory = write_model("qwen3_5", tmp_path)
    weights = dict(load_model(model_directory).requires_grad_(False).named_parameters())
    with closing(start_generator(model_directory, limit_mm_per_prompt={"image": 1, "video": 0})) as generator:
        assert generator.load("version", weights.items()) == rlkit.checksums(weights.items())
        assert type(transformers.AutoConfig.from_pretrained(model_directory)) is transformers.Qwen3_5Config


def test_missing_and_unexpected_tensors_are_rejected(model_directory):
    weights = load_saved_weights(model_directory)
    with closing(start_generator(model_directory)) as generator:
        with pytest.raises(Exception, match="model.norm"):
            generator.load("missing", [item for item in weights.items() if item[0] != "model.norm.weight"])
        with pytest.raises(Exception, match="unexpected_layer"):
            generator.load("unexpected", [*weights.items(), ("model.unexpected_layer.weight", torch.ones(3))])


def test_failed_startup_preserves_global_state(model_directory, monkeypatch):
    def modify_globals_and_fail(*_, **__):
        os.environ.update(TORCHINDUCTOR_CACHE_DIR="modified", TRITON_CACHE_DIR="modified")
        random.seed(0)
        raise MemoryError

    monkeypatch.setattr("vllm.LLM", modify_globals_and_fail)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "original")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    rng_state = random.getstate()
    with pytest.raises(MemoryError):
        start_generator(model_directory)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == "original"
    assert "TRITON_CACHE_DIR" not in os.environ
    assert random.getstate() == rng_state


@pytest.mark.parametrize("architecture, cached_sample_count, expected", [("qwen3_5_text", 5, 5), ("qwen3", 5, 64)])
def test_max_num_seqs_fits_the_recurrent_state_cache(
    get_tiny_model, tmp_path, monkeypatch, architecture, cached_sample_count, expected
):
    model_directory = get_tiny_model(architecture)
    _, sample_bytes = rlkit.estimate_cache_bytes(transformers.AutoConfig.from_pretrained(model_directory), 4, 1)
    monkeypatch.setattr(rlkit, "MemoryPlan", partial(rlkit.MemoryPlan, cache_bytes=cached_sample_count * sample_bytes))
    with mock.patch.object(rlkit, "VllmGenerator", side_effect=MemoryError) as generator, pytest.raises(MemoryError):
        run_training(model_directory, tmp_path, use_vllm=True)
    assert generator.call_args.kwargs["max_num_seqs"] == expected
