"""experiments/curriculum.py."""

import json
from collections import Counter

import pytest
from processes import launch_with_accelerate
from tasks import create_rows
from training import assert_same_weights, get_options, read_completions, read_jsonl

import rlkit
from experiments.curriculum import CurriculumConfig, sample_with_curriculum

OPTIONS = {"pass_reward": 0.5, "max_steps": 6, "prompts_per_step": 4, "max_completion_length": 4}
SAVE_OPTIONS = {"save_strategy": "steps", "save_steps": 3}


def train_with_curriculum(model_directory, output_directory, arguments=None, **overrides):
    config = CurriculumConfig(**get_options(model_directory, output_directory, **OPTIONS | overrides))
    return rlkit.train(config, rollout=sample_with_curriculum, **arguments or {})


def assert_same_steps_after_checkpoint(original_directory, resumed_directory):
    original_records = [record for record in read_completions(original_directory) if record["step"] > 3]
    assert [record for record in read_completions(resumed_directory) if record["step"] > 3] == original_records
    assert_same_weights(original_directory, resumed_directory)


def test_prompts_with_mixed_outcomes_are_drawn_most(model_directory, tmp_path):
    def score_by_level(level):
        """Level 0 always fails, level 1 always passes, and level 2 alternates."""
        return [index % 2 if row_level == 2 else row_level for index, row_level in enumerate(level)]

    options = {"reward_funcs": [], "prompts_per_step": 24, "pass_rate_decay": 0, "max_completion_length": 1}
    run = train_with_curriculum(model_directory, tmp_path, {"reward_funcs": score_by_level}, **options)
    levels = {row["prompt"]: row["level"] for row in create_rows()}
    counts = Counter(levels[record["prompt"]] for record in read_completions(tmp_path) if record["step"] > 3)
    assert counts[2] > 0.8 * counts.total()
    assert run.state == {f"pass_rate/{index}": [0, 1, 0.5][index % 3] for index in range(12)}


def test_resumed_run_equals_uninterrupted_run(model_directory, tmp_path):
    original = train_with_curriculum(model_directory, tmp_path / "original")
    train_with_curriculum(model_directory, tmp_path / "resumed", max_steps=3, **SAVE_OPTIONS)
    resumed = train_with_curriculum(model_directory, tmp_path / "resumed", resume_from_checkpoint=True)
    assert resumed.state == original.state
    assert_same_steps_after_checkpoint(original.output_dir, resumed.output_dir)


def test_evaluation_does_not_change_pass_rates(model_directory, tmp_path):
    run = train_with_curriculum(model_directory, tmp_path, max_steps=0, eval_strategy="steps")
    assert len(run.evaluations) == 1
    assert run.state == {}


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run_with_two_processes(model_directory, tmp_path):
    def launch(name, **overrides):
        options = get_options(model_directory, tmp_path / name, **OPTIONS | SAVE_OPTIONS | overrides)
        with launch_with_accelerate("ddp", 2, options, tmp_path, "experiments.curriculum", ["--module"]) as process:
            process.wait_for_exit()
        return json.loads((tmp_path / name / "checkpoint-6/state.json").read_text())["run_state"]

    original_state = launch("original")
    resumed_state = launch("resumed", resume_from_checkpoint=str(tmp_path / "original/checkpoint-3"))
    assert resumed_state == original_state
    assert_same_steps_after_checkpoint(tmp_path / "original", tmp_path / "resumed")
    drawn_prompts = {record["prompt"] for record in read_completions(tmp_path / "original")}
    assert len(original_state) == len(drawn_prompts)  # both ranks' keys were merged
    assert all("curriculum/pass_rate" in metrics for metrics in read_jsonl(tmp_path / "resumed/metrics.jsonl"))
