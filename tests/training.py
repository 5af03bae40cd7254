"""Run `rlkit.train` on a tiny model, and read what it wrote."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import BOS_ID, load_model

import rlkit

VLLM_OPTIONS = {"use_vllm": True, "vllm_engine_kwargs": {"enforce_eager": True}}
LOGPROB_DIFFERENCE = "sampling/sampling_logp_difference/mean"
LOGPROB_TOLERANCE = 0.05 if torch.cuda.is_available() else 1e-4
requires_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="requires vLLM")


def get_options(model_directory, output_directory, **overrides):
    return {
        "model_name_or_path": model_directory,
        "output_dir": str(output_directory),
        "dataset_name": "tasks:create_rows",
        "reward_funcs": ["tasks:score_even_tokens"],
        "max_steps": 2,
        "max_completion_length": 10,
        "prompts_per_step": 3,
        "num_generations": 4,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "log_completions": True,
    } | overrides


def run_training(model_directory, output_directory, arguments=None, **overrides):
    """`arguments` are keyword arguments of `rlkit.train`, and `overrides` are `Config` options."""
    arguments = arguments or {}
    if "reward_funcs" in arguments:
        overrides = {"reward_funcs": []} | overrides
    return rlkit.train(rlkit.Config(**get_options(model_directory, output_directory, **overrides)), **arguments)


def call_before_step(step, callback):
    """Return `train` arguments that call `callback` before generation, when `step` steps are complete."""

    def rollout(run, prompts, sampling):
        if run.step == step and not run.evaluating:
            callback()
        return rlkit.sample_and_score(run, prompts, sampling)

    return {"rollout": rollout}


def get_server_options(url):
    return {"vllm_mode": "server", "vllm_server_base_url": url}


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_completions(directory):
    return read_jsonl(Path(directory) / "completions.jsonl")


def list_checkpoint_steps(directory):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(directory).glob("checkpoint-*"))


def load_saved_weights(directory):
    (path,) = Path(directory).glob("*model.safetensors")
    return load_file(path)


def compute_relative_error(actual, expected):
    squared_error = sum((actual[name].double() - value.double()).square().sum() for name, value in expected.items())
    squared_norm = sum(value.double().square().sum() for value in expected.values())
    return (squared_error / (1e-30 + squared_norm)).sqrt().item()


def assert_same_weights(first_directory, second_directory):
    first = load_saved_weights(first_directory)
    second = load_saved_weights(second_directory)
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []


def assert_generator_tracks_trainer(run, initial_model_directory):
    """The log-probs agreed at every step, and the weights changed enough for stale weights to be detectable."""
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < LOGPROB_TOLERANCE
    ids = torch.tensor([[BOS_ID, 12, 13, 14, 15]])
    initial = load_model(initial_model_directory)(input_ids=ids).logits.log_softmax(-1)
    final = run.model.float().cpu()(input_ids=ids).logits.log_softmax(-1)
    assert (initial - final).abs().mean() > max(0.05, 2 * LOGPROB_TOLERANCE)
