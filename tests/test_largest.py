"""The task of configs/largest.yaml, and the benchmark that trains both rlkit and TRL on it."""

import re

import pytest
from training import get_options

import rlkit
from experiments import largest


def list_numbers(row):
    return [int(number) for number in re.findall(r"\d+", row["prompt"][0]["content"])]


def test_answers_are_the_maximum_and_no_problem_is_in_both_splits():
    test_rows = largest.create_rows("test")
    train_rows = largest.create_rows("train")
    assert all(int(row["answer"]) == max(list_numbers(row)) for row in test_rows + train_rows)
    assert len({frozenset(list_numbers(row)) for row in test_rows + train_rows}) == 256 + 4096


def test_only_the_first_number_is_scored():
    texts = [" 93.", " 93, and", " 42, 93", " 930", ""]
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    for completions in (texts, chats):
        assert largest.score_first_number(completions, ["93"] * 5) == [1, 1, 0, 0, 0]


def score_even_words(completions, **_):
    return [sum(word[-1] in "02468" for word in completion.split()) / 10 for completion in completions]


@pytest.mark.slow
def test_learning_benchmark_records_both_trainers_from_the_same_start(model_directory):
    from experiments.bench import learning

    options = {"reward_funcs": "test_largest:score_even_words", "max_steps": 15, "eval_steps": 10}
    config = rlkit.Config(**get_options(model_directory, "", **options, learning_rate=3e-3))
    curves = [learning.measure_curve(config, trainer, seed=1, micro_batch=4) for trainer in ("rlkit", "TRL")]
    assert curves[0]["points"][0] == curves[1]["points"][0]
    for curve in curves:
        assert [point["step"] for point in curve["points"]] == [0, 10, 15]
        assert curve["points"][-1]["reward"] > curve["points"][0]["reward"] + 0.2
    assert [len(axes.lines) for axes in learning.plot_curves(curves).axes] == [2, 2]
