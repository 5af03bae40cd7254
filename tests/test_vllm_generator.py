"""VllmGenerator, with one engine shared by all tests. They run on a GPU or on vLLM's CPU build."""

import time
from dataclasses import replace

import pytest
import torch
from processes import PythonProcess, format_flags
from reference import compute_logprobs, get_samples
from step_recorder import record_steps
from tiny_models import EOS_ID
from training import (
    LOGPROB_TOLERANCE,
    VLLM_OPTIONS,
    assert_generator_tracks_trainer,
    call_before_step,
    get_options,
    load_saved_weights,
    read_jsonl,
    requires_vllm,
    run_training,
)
from vllm_engines import (
    assert_exact_checksums,
    assert_prefetched_requests_continue,
    discard_weight_updates,
    get_engine_core,
    get_worker,
    keep_open,
    mark_asleep,
    start_generator,
)

import rlkit

pytestmark = [pytest.mark.vllm, requires_vllm, pytest.mark.xdist_group("vllm_generator")]


@pytest.fixture(scope="module")
def generator(model_directory):
    generator = start_generator(model_directory)
    with keep_open(generator):
        yield generator
    generator.close()


@pytest.fixture
def train(generator, model_directory, tmp_path):
    """`run_training` in fp32 with the shared engine."""

    def train_with_shared_engine(arguments=None, **options):
        arguments = {"generator": generator} | (arguments or {})
        return run_training(model_directory, tmp_path / "run", arguments, bf16=False, **options)

    return train_with_shared_engine


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("algorithm", ["grpo", "online_dpo"])
def test_engine_tracks_trainer(train, model_directory, algorithm, use_peft):
    with assert_exact_checksums(rlkit.VllmGenerator):
        run = train(algorithm=algorithm, use_peft=use_peft, max_steps=6, learning_rate=3e-3)
    assert_generator_tracks_trainer(run, model_directory)


def find_stop_lengths(tokenizer, ids, stop_strings):
    """Return the length of each prefix of `ids` that satisfies a stop condition."""
    return [
        length
        for length in range(1, len(ids) + 1)
        if ids[length - 1] == EOS_ID or any(stop in tokenizer.decode(ids[:length]) for stop in stop_strings)
    ]


def test_logprobs_and_stop_conditions_follow_each_request(train):
    """Each case is (Sampling overrides, temperature of the reported log-probs)."""
    cases = [
        ({"temperature": 0.6}, 0.6),
        ({"top_k": 3, "temperature": 0.6}, 1.0),
        ({"top_p": 0.5}, 1.0),
        ({"min_p": 0.3}, 1.0),
        ({}, 1.0),
        ({"repetition_penalty": 1.5}, 1.0),
        ({"stop": ["w7", "w8 w"], "max_tokens": 60}, 1.0),
    ]

    def rollout(run, prompts, sampling):
        for overrides, temperature in cases:
            for group in rlkit.generate(run, prompts, replace(sampling, **overrides)):
                assert len({tuple(sample.ids) for sample in group.samples}) > 1
                for sample in group.samples:
                    expected = compute_logprobs(run.model, None, group.prompt, sample.ids, temperature)
                    assert sample.logprobs == pytest.approx(expected.tolist(), abs=3 * LOGPROB_TOLERANCE)
                    stop_lengths = find_stop_lengths(run.processor, sample.ids, overrides.get("stop", []))
                    assert stop_lengths == ([len(sample.ids)] if sample.finish == "stop" else [])
        return rlkit.sample_and_score(run, prompts, sampling)

    assert len(train({"rollout": rollout}).history) == 2


def test_prompt_seed_determines_the_samples(generator, model_directory):
    generator.load("seeded", load_saved_weights(model_directory).items())
    prompts = [rlkit.Prompt([12, 13], seed=seed) for seed in (10, 10, 99)]
    results = generator.sample(prompts, rlkit.Sampling(n=4, max_tokens=10), lambda: None)
    first, same_seed, other_seed = [[sample.ids for sample in samples] for samples in results]
    assert first == same_seed
    assert first != other_seed


def test_discarded_weight_update_fails_the_checksums(train, generator):
    with discard_weight_updates(generator), pytest.raises(rlkit.RunError, match="sync failed after step 1"):
        train()


def test_weights_corrupted_after_sync_fail_the_logprob_check(train, generator):
    def corrupt_weights():
        for parameter in get_worker(generator).get_model().parameters():
            parameter.data.normal_()

    arguments = call_before_step(1, corrupt_weights) | {"reward_funcs": lambda completions: [0.0] * len(completions)}
    with pytest.raises(rlkit.RunError, match="generator and the trainer disagree at step 2"):
        train(arguments)


def test_engine_steps_without_tokens_are_a_stall(train, generator, tmp_path, monkeypatch, capfd):
    def step_without_tokens():
        time.sleep(0.01)
        return {}, False

    arguments = call_before_step(
        1, lambda: monkeypatch.setattr(get_engine_core(generator), "step_fn", step_without_tokens)
    )
    with pytest.raises(rlkit.RunError, match="No progress for 4 s .* in generation"):
        train(arguments, stall_timeout=4)
    assert "core_client.py" in capfd.readouterr().err
    assert (tmp_path / "run/checkpoint-1").exists()


def test_failed_prefix_cache_reset_is_an_error(generator, model_directory, monkeypatch):
    monkeypatch.setattr(generator.llm, "reset_prefix_cache", lambda: False)
    with pytest.raises(rlkit.RunError, match="did not reset its prefix cache"):
        generator.load("version", load_saved_weights(model_directory).items())


def test_cuda_cache_is_emptied_before_each_wake_up(generator, model_directory, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty_cache"))
    monkeypatch.setattr(generator.llm, "wake_up", lambda tags=None: events.append(tags))
    mark_asleep(generator)
    generator.load("version", load_saved_weights(model_directory).items())
    assert events[events.index(["weights"]) - 1 :][:4] == ["empty_cache", ["weights"], "empty_cache", ["kv_cache"]]


def test_prefetched_requests_continue_after_a_sync(generator, model_directory, tmp_path):
    assert_prefetched_requests_continue(generator, model_directory, tmp_path, "tasks:create_long_rows")


def test_engine_steps_are_distributed_evenly_over_training_steps(train, generator, monkeypatch):
    engine_core = get_engine_core(generator)
    original_step = engine_core.step_fn
    engine_step_counts = [0] * 9

    def count_and_step():
        engine_step_counts[len(steps)] += 1
        return original_step()

    monkeypatch.setattr(engine_core, "step_fn", count_and_step)
    with record_steps() as steps:
        train(max_staleness=2, max_steps=9, learning_rate=0, max_completion_length=150, num_generations=32)
    for step in steps:
        assert max(len(sample.ids) for sample in get_samples(step.groups)) == 150
    assert all(45 <= count <= 65 for count in engine_step_counts[1:7]), engine_step_counts


def test_second_process_starts_its_own_engine(train, model_directory, tmp_path):
    def train_in_subprocess():
        flags = format_flags(get_options(model_directory, tmp_path / "other", **VLLM_OPTIONS))
        with PythonProcess(["rlkit.py", *flags], tmp_path / "other.log") as trainer:
            trainer.wait_for_exit()

    assert len(train(call_before_step(1, train_in_subprocess)).history) == 2
    assert len(read_jsonl(tmp_path / "other/metrics.jsonl")) == 2
