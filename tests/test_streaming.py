"""rlkit.open_stream and overlap_rewards, with each generator."""

import asyncio
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest
import torch
from faulty_generators import create_generator
from processes import start_server
from reference import compare_gradients
from tasks import score_even_tokens, score_with_ties
from training import (
    LOGPROB_DIFFERENCE,
    LOGPROB_TOLERANCE,
    assert_same_weights,
    get_server_options,
    read_completions,
    requires_vllm,
    run_training,
)

import rlkit
from experiments import environments

ENGINE_OPTIONS = {"enforce_eager": True, "max_model_len": 256, "gpu_memory_utilization": 0.05}
VLLM_MARKS = [pytest.mark.vllm, requires_vllm]
VLLM_BACKENDS = [pytest.param("vllm", marks=VLLM_MARKS), pytest.param("vllm_server", marks=VLLM_MARKS)]
ALL_BACKENDS = ["transformers", pytest.param("server", marks=pytest.mark.slow), *VLLM_BACKENDS]

pytestmark = pytest.mark.xdist_group("streaming")


@pytest.fixture(scope="module")
def get_backend(model_directory, tmp_path_factory):
    """Return a function that starts a backend once, and returns its `train` arguments and options."""
    backends = {"transformers": ({}, {"use_vllm": False})}

    def start_once(name):
        if name not in backends and name == "vllm":
            options = ENGINE_OPTIONS | {"load_format": "dummy", "kv_cache_memory_bytes": 2**26}
            generator = rlkit.VllmGenerator(model_directory, torch.float32, **options)
            cleanup.callback(generator.close)
            cleanup.enter_context(mock.patch.object(generator, "close", generator.abort_requests))
            backends[name] = ({"generator": generator}, {})
        elif name not in backends:
            options = {"use_vllm": True, **ENGINE_OPTIONS} if name == "vllm_server" else {"use_vllm": False}
            directory = tmp_path_factory.mktemp(name)
            server = cleanup.enter_context(start_server(model_directory, directory, dtype="float32", **options))
            backends[name] = ({}, get_server_options(server.url))
        return backends[name]

    with ExitStack() as cleanup:
        yield start_once


@pytest.fixture
def train(backend, get_backend, model_directory, tmp_path):
    backend_arguments, options = get_backend(backend)

    def train_with_backend(name, arguments, **overrides):
        overrides = {"bf16": False} | options | overrides
        return run_training(model_directory, tmp_path / name, backend_arguments | arguments, **overrides)

    return train_with_backend


def drain_stream(stream):
    results = []
    while stream.pending:
        results += stream.poll()
    return results


def stream_in_reverse_order(run, prompts, sampling):
    """Submit the last prompt first, with a poll between submissions."""
    stream = rlkit.open_stream(run)
    results = []
    for key, prompt in reversed(list(enumerate(prompts))):
        stream.submit(key, prompt, sampling)
        results += stream.poll()
    samples = {(key, index): sample for key, index, sample in results + drain_stream(stream)}
    assert len(samples) == len(prompts) * sampling.n
    groups = []
    for key, prompt in enumerate(prompts):
        groups.append(rlkit.Group(prompt, [samples[key, index] for index in range(sampling.n)]))
    return rlkit.score(run, groups)


def create_multi_turn_rollout(get_delay):
    async def respond(episode, turn):
        await asyncio.sleep(get_delay(episode.prompt.seed))
        return [20, 21] if episode.turn_count < 3 else None

    def run_rollout(run, prompts, sampling):
        episodes_by_prompt = [environments.create_episodes(prompt, sampling.n) for prompt in prompts]
        episodes = [episode for group_episodes in episodes_by_prompt for episode in group_episodes]
        environments.run_episodes(run, episodes, sampling, respond, max_turn_tokens=4)
        return rlkit.score(run, list(map(environments.create_group, prompts, episodes_by_prompt)))

    return run_rollout


def read_completion_ids(run):
    return [record["completion_ids"] for record in read_completions(run.output_dir)]


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_streamed_samples_equal_batch_samples(train):
    batch_run = train("batch", {})
    stream_run = train("stream", {"rollout": stream_in_reverse_order})
    assert read_completion_ids(stream_run) == read_completion_ids(batch_run)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in stream_run.history) < LOGPROB_TOLERANCE


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_episodes_do_not_depend_on_completion_order(train):
    options = {"max_steps": 1, "max_completion_length": 16}
    first = train("first", {"rollout": create_multi_turn_rollout(lambda seed: seed % 5 / 100)}, **options)
    second = train("second", {"rollout": create_multi_turn_rollout(lambda seed: -seed % 5 / 100)}, **options)
    assert read_completion_ids(first) == read_completion_ids(second)
    assert len(set(map(tuple, read_completion_ids(first)))) == 12
    assert first.history[0][LOGPROB_DIFFERENCE] < LOGPROB_TOLERANCE


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_each_streamed_request_uses_its_own_sampling(train):
    lengths = {}

    def stream_with_various_lengths(run, prompts, sampling):
        stream = rlkit.open_stream(run)
        assert stream.poll() == []
        for max_tokens in (1, 3, 7):
            stream.submit(max_tokens, prompts[0], replace(sampling, n=1, max_tokens=max_tokens, temperature=0))
        for key, _, sample in drain_stream(stream):
            lengths[key] = (len(sample.ids), len(sample.logprobs), sample.finish)
        return rlkit.sample_and_score(run, prompts, sampling)

    train("run", {"rollout": stream_with_various_lengths}, max_steps=1)
    assert lengths == {length: (length, length, "length") for length in (1, 3, 7)}


@pytest.mark.parametrize("backend", VLLM_BACKENDS)
def test_later_short_request_finishes_before_earlier_long_one(train):
    keys = []

    def submit_during_generation(run, prompts, sampling):
        stream = rlkit.open_stream(run)
        stream.submit("long", prompts[0], replace(sampling, n=1, max_tokens=200, temperature=0, stop_ids=[]))
        results = stream.poll()
        stream.submit("short", prompts[1], replace(sampling, n=1, max_tokens=1))
        keys.extend(key for key, _, _ in results + drain_stream(stream))
        return rlkit.sample_and_score(run, prompts, sampling)

    train("run", {"rollout": submit_during_generation}, max_steps=1)
    assert keys == ["short", "long"]


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_abandoned_requests_do_not_affect_later_steps(train):
    def abandon_stream(run, prompts, sampling):
        groups = stream_in_reverse_order(run, prompts, sampling)
        stream = rlkit.open_stream(run)
        stream.submit("abandoned", prompts[0], replace(sampling, max_tokens=30))
        stream.poll()
        return groups

    expected = read_completion_ids(train("batch", {}))
    assert read_completion_ids(train("stream", {"rollout": abandon_stream})) == expected


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_overlap_rewards_gives_equal_scores(train):
    async def score_asynchronously(completion_ids):
        await asyncio.sleep(0.01)
        return score_even_tokens(completion_ids)

    arguments = {"reward_funcs": [score_with_ties, score_asynchronously]}
    options = {"reward_weights": [1.0, 0.5], "missing_eos_penalty": 0.3, "eval_strategy": "steps"}
    expected = train("sequential", arguments, **options)
    actual = train("overlapped", arguments, overlap_rewards=True, **options)
    assert read_completions(actual.output_dir) == read_completions(expected.output_dir)
    assert actual.evaluations == expected.evaluations


def test_multi_turn_gradient_matches_reference(model_directory, tmp_path):
    rollout = create_multi_turn_rollout(lambda seed: 0)
    _, _, gradient_error = compare_gradients(model_directory, tmp_path, None, rollout, max_completion_length=15)
    assert gradient_error < 1e-4


class OneByOneGenerator(rlkit.TransformersGenerator):
    """Finishes one request per poll, the most recent first."""

    def before_poll(self, requests):
        pass

    def poll(self, requests, progress):
        self.before_poll(requests)
        request_id = next(reversed(requests))
        return super().poll({request_id: requests[request_id]}, progress)


@pytest.mark.parametrize("is_async", [False, True])
def test_overlap_rewards_scores_samples_once_while_others_generate(model_directory, tmp_path, is_async):
    is_called = threading.Event()
    call_sizes = []

    def score(completion_ids):
        call_sizes.append(len(completion_ids))
        is_called.set()
        return score_even_tokens(completion_ids)

    async def score_asynchronously(completion_ids):
        return score(completion_ids)

    def wait_before_last_request(requests):
        assert len(requests) > 1 or is_called.wait(30)

    generator = create_generator(model_directory, OneByOneGenerator)
    generator.before_poll = wait_before_last_request
    arguments = {"generator": generator, "reward_funcs": score_asynchronously if is_async else score}
    options = {"max_steps": 1, "bf16": False}
    run_training(model_directory, tmp_path / "overlapped", arguments, overlap_rewards=True, **options)
    assert len(call_sizes) > 1
    assert sum(call_sizes) == 12
    records = read_completions(tmp_path / "overlapped")
    expected_rewards = score_even_tokens([record["completion_ids"] for record in records])
    assert [record["reward"] for record in records] == expected_rewards


def test_overlap_rewards_gives_identical_weights(model_directory, tmp_path):
    run_training(model_directory, tmp_path / "sequential", use_vllm=False)
    run_training(model_directory, tmp_path / "overlapped", use_vllm=False, overlap_rewards=True)
    assert_same_weights(tmp_path / "sequential", tmp_path / "overlapped")


def test_overlapped_reward_exception_names_the_function(model_directory, tmp_path):
    def broken_reward(completions):
        raise KeyError("answer")

    with pytest.raises(rlkit.RunError, match="broken_reward raised KeyError"):
        run_training(model_directory, tmp_path, {"reward_funcs": broken_reward}, overlap_rewards=True)


@pytest.mark.slow
def test_stream_that_finishes_nothing_ends_run_at_stall_timeout(model_directory, tmp_path):
    class StalledGenerator(rlkit.TransformersGenerator):
        def poll(self, requests, progress):
            time.sleep(0.01)
            return {}

    arguments = {"generator": create_generator(model_directory, StalledGenerator), "rollout": stream_in_reverse_order}
    with pytest.raises(rlkit.RunError, match=r"stall_timeout\) in generation"):
        run_training(model_directory, tmp_path, arguments, stall_timeout=2, bf16=False)


def test_blocked_tool_ends_run_at_stall_timeout(model_directory, tmp_path):
    arguments = {"rollout": create_multi_turn_rollout(lambda seed: 600)}
    with pytest.raises(rlkit.RunError, match="stall_timeout"):
        run_training(model_directory, tmp_path, arguments, stall_timeout=2)
