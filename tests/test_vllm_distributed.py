"""vLLM with data and tensor parallelism, in server.py and in trainer processes."""

import time

import pytest
from processes import launch_with_accelerate, start_server
from reference import compute_logprobs
from servers import create_client, post_json, wait_until_healthy
from tiny_models import BOS_ID, load_model
from training import (
    LOGPROB_DIFFERENCE,
    LOGPROB_TOLERANCE,
    VLLM_OPTIONS,
    assert_generator_tracks_trainer,
    get_options,
    get_server_options,
    load_saved_weights,
    read_jsonl,
    requires_vllm,
    run_training,
)
from vllm_engines import SERVER_OPTIONS, assert_exact_checksums

import rlkit

pytestmark = [pytest.mark.vllm, requires_vllm, pytest.mark.xdist_group("vllm_distributed")]


@pytest.fixture(scope="module", params=["data_parallel_size", "tensor_parallel_size"])
def server(request, model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with start_server(model_directory, directory, **SERVER_OPTIONS, **{request.param: 2}) as server:
        yield server


def test_server_generates_from_text_with_its_initial_weights(server):
    wait_until_healthy(server)
    response = post_json(server, "/generate", prompts=["w1 w2", "w3"], n=2, max_tokens=5).json()
    assert len(response.get("completion_ids", [])) == 4, response


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7, "max_steps": 25}, {"top_k": 9, "algorithm": "online_dpo", "use_peft": True, "max_steps": 10}],
    ids=["grpo", "dpo-lora"],
)
def test_server_tracks_trainer(server, model_directory, tmp_path, options):
    """The model has one KV head, so tensor parallelism replicates it. The checksums must count it once."""
    options = options | get_server_options(server.url) | {"prompts_per_step": 5, "learning_rate": 2e-3}
    with assert_exact_checksums(rlkit.HttpGenerator):
        run = run_training(model_directory, tmp_path, **options)
    assert_generator_tracks_trainer(run, model_directory)


def test_server_prefetches_rollouts(server, model_directory, tmp_path):
    options = get_server_options(server.url) | {"max_staleness": 2, "max_steps": 6, "learning_rate": 3e-3}
    assert run_training(model_directory, tmp_path, **options).history[-1]["staleness"] == 2


def test_server_generates_between_requests(server, model_directory):
    """A started request finishes in the background, so that a later sync does not affect its samples."""
    client = create_client(server.url, timeout=300)
    weights = load_saved_weights(model_directory)
    prompt = rlkit.Prompt([BOS_ID, 12], seed=1)
    sampling = rlkit.Sampling(n=8, max_tokens=5)
    client.load("old", weights.items())
    client.start([prompt], sampling, lambda: None)
    time.sleep(3)
    client.load("new", [(name, 2 * tensor) for name, tensor in weights.items()])
    (samples,) = client.sample([prompt], sampling, lambda: None)
    assert len(samples) == 8
    old_model = load_model(model_directory)
    for sample in samples:
        expected_logprobs = compute_logprobs(old_model, None, prompt, sample.ids, 1.0).tolist()
        assert sample.version == "old"
        assert sample.logprobs == pytest.approx(expected_logprobs, abs=3 * LOGPROB_TOLERANCE)


@pytest.mark.parametrize("layout, tensor_parallel_size", [("ddp", 1), ("zero3", 2)])
def test_colocated_engines_track_two_trainer_ranks(model_directory, tmp_path, layout, tensor_parallel_size):
    options = get_options(model_directory, tmp_path / "run", **VLLM_OPTIONS, max_steps=4)
    options |= {"vllm_tensor_parallel_size": tensor_parallel_size}
    with launch_with_accelerate(layout, 2, options, tmp_path) as trainer:
        assert "Checksums differ" not in trainer.wait_for_exit()
    history = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in history) < LOGPROB_TOLERANCE
    assert len(read_jsonl(tmp_path / "run/completions.jsonl")) == 4 * 3 * 4
