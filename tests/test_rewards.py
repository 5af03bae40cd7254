"""Reward functions and reward models: weighting, invalid results and timeouts."""

import asyncio
import math
import re
import time

import numpy as np
import pytest
import torch
import transformers
from tasks import create_rows, score_even_tokens
from tiny_models import ARCHITECTURES, CHAT_TEMPLATE, EOS_ID, create_tokenizer
from training import assert_same_weights, list_checkpoint_steps, read_completions, run_training

import rlkit


def create_faulty_reward(fault):
    """Return a reward function that works at the first step, and then returns `fault(sample_count)`."""

    def faulty_reward(completion_ids, trainer_state):
        return fault(len(completion_ids)) if trainer_state.global_step else score_even_tokens(completion_ids)

    return faulty_reward


def block_in_sleep(sample_count):
    time.sleep(600)


def block_holding_gil(sample_count):
    re.match(r"(a+)+$", "a" * 60 + "b")


async def block_in_coroutine(sample_count):
    await asyncio.sleep(600)


@pytest.mark.parametrize(
    "fault",
    [
        block_in_sleep,
        pytest.param(block_holding_gil, marks=pytest.mark.slow),
        pytest.param(block_in_coroutine, marks=pytest.mark.slow),
    ],
)
def test_blocked_reward_times_out_and_saves_a_checkpoint(model_directory, tmp_path, capfd, fault):
    with pytest.raises(rlkit.RunError, match="No progress for 1.5 s .* reward function faulty_reward"):
        run_training(model_directory, tmp_path, {"reward_funcs": create_faulty_reward(fault)}, stall_timeout=1.5)
    assert "in assign_rewards" in capfd.readouterr().err  # the stack dump
    assert list_checkpoint_steps(tmp_path) == [1]


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda count: 1 / 0, "raised ZeroDivisionError"),
        (lambda count: 1.0, "returned 1.0, not a list of 12"),
        (lambda count: [1.0] * (count - 1), "returned .* not a list of 12"),
        (lambda count: ["1"] * count, "returned '1'"),
        (lambda count: [math.inf] * count, "returned inf"),
        (lambda count: [[1.0]] * count, r"returned \[1.0\]"),
    ],
    ids=["exception", "scalar", "too_short", "string", "infinity", "nested_list"],
)
def test_reward_error_names_the_function_and_saves_a_checkpoint(model_directory, tmp_path, fault, message):
    with pytest.raises(rlkit.RunError, match=f"faulty_reward {message}"):
        run_training(model_directory, tmp_path, {"reward_funcs": create_faulty_reward(fault)})
    assert list_checkpoint_steps(tmp_path) == [1]


def test_reward_is_the_weighted_sum_of_tensor_and_array_scores(model_directory, tmp_path):
    async def score_length(completion_ids):
        return torch.tensor([len(ids) for ids in completion_ids])

    def score_level_zero(level):
        return np.array([1.0 if row_level == 0 else math.nan for row_level in level])

    options = {"reward_weights": [0.5, 100], "missing_eos_penalty": 3, "prompts_per_step": 12}
    run_training(model_directory, tmp_path, {"reward_funcs": [score_length, score_level_zero]}, **options)
    levels = {row["prompt"]: row["level"] for row in create_rows()}
    for sample in read_completions(tmp_path):
        ids = sample["completion_ids"]
        assert sample["reward"] == 0.5 * len(ids) + 100 * (levels[sample["prompt"]] == 0) - 3 * (ids[-1] != EOS_ID)


def test_constant_rewards_and_truncation_warn_and_leave_the_weights_unchanged(model_directory, tmp_path, capsys):
    arguments = {"reward_funcs": lambda completions: [1] * len(completions)}
    run_training(model_directory, tmp_path, arguments, max_completion_length=1, top_k=1)
    stderr = capsys.readouterr().err
    assert "All advantages were 0" in stderr
    assert "were truncated" in stderr
    assert_same_weights(tmp_path, model_directory)


@pytest.mark.parametrize("algorithm, label_count", [("grpo", 1), ("online_dpo", 2)])
def test_reward_model_scores_match_unbatched_scores(model_directory, tmp_path, algorithm, label_count):
    """The reward model has its own chat template, and `micro_batch_tokens` forces several padded batches."""
    config = transformers.AutoConfig.for_model("llama", **ARCHITECTURES["llama"], num_labels=label_count)
    classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    classifier.save_pretrained(tmp_path / "reward_model")
    tokenizer = create_tokenizer()
    tokenizer.chat_template = "w50 " + CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path / "reward_model")
    run_training(
        model_directory,
        tmp_path / "run",
        algorithm=algorithm,
        reward_model_name_or_path=str(tmp_path / "reward_model"),
        reward_weights=[1, 2],
        system_prompt="w1",
        micro_batch_tokens=90,
    )
    for sample in read_completions(tmp_path / "run"):
        inputs = tokenizer.apply_chat_template(sample["prompt"] + sample["completion"], return_tensors="pt")
        logits = classifier(**inputs).logits[0].tolist()
        model_score = logits[0] if label_count == 1 else logits[1] - logits[0]
        (function_score,) = score_even_tokens([sample["completion_ids"]])
        assert sample["reward"] == pytest.approx(function_score + 2 * model_score, abs=1e-4)


def test_reward_model_without_a_classification_head_is_rejected(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="is not a reward model"):
        run_training(model_directory, tmp_path, reward_model_name_or_path=model_directory)
