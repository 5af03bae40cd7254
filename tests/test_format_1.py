"""Run directories written by release 0.1.0 (commit a63889a) resume and fork.

data/format_1/ holds the base model, the dataset and two runs of 2 steps. `expected.json` holds that release's metrics
for uninterrupted runs of 4 steps. Never regenerate these files.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
from tiny_models import load_model
from training import assert_same_weights, read_jsonl

import rlkit

RUN_NAMES = ["full", "lora"]


@pytest.fixture(autouse=True)
def copy_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data/format_1", tmp_path / "format_1"))


def train_from_stored_config(run_name, *flags):
    return rlkit.train(rlkit.parse_args(["--config", f"{run_name}/config.yaml", *flags]))


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_resume_matches_uninterrupted_run(run_name):
    stored_completions = read_jsonl(f"{run_name}/completions.jsonl")
    run = train_from_stored_config(run_name, "--output_dir", run_name, "--resume_from_checkpoint", "--max_steps", "4")
    expected = json.loads(Path("expected.json").read_text())[run_name]
    actual = [{key: metrics[key] for key in expected[0]} for metrics in run.history]
    assert actual == [pytest.approx(metrics, rel=2e-3, abs=1e-5) for metrics in expected]
    assert [metrics["step"] for metrics in run.evaluations] == [0, 2, 4]
    assert read_jsonl(f"{run_name}/completions.jsonl")[: len(stored_completions)] == stored_completions


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_fork_with_zero_steps_exports_checkpoint_weights(run_name):
    checkpoint = f"{run_name}/checkpoint-2"
    train_from_stored_config(run_name, "--output_dir", "fork", "--resume_from_checkpoint", checkpoint, "--max_steps=0")
    assert_same_weights("fork", run_name)


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_resume_refuses_changed_dataset(run_name):
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace('"level": 2', '"level": 1'))
    with pytest.raises(rlkit.RunError, match="dataset"):
        train_from_stored_config(run_name, "--output_dir", run_name, "--resume_from_checkpoint", "--max_steps", "4")


def test_stored_models_load():
    assert load_model("full").config.hidden_size == 16
    assert peft.AutoPeftModelForCausalLM.from_pretrained("lora").active_peft_config.r == 2
