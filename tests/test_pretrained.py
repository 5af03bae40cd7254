"""Pretrained models learn with the configs in configs/."""

import json

import pytest
from processes import REPOSITORY_ROOT, PythonProcess, format_flags, start_server
from tiny_models import SMOLLM2
from training import get_server_options, read_jsonl, run_training

import rlkit

pytestmark = pytest.mark.slow
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EVALUATION_OPTIONS = {"num_generations_eval": 2}  # 32 samples of the arithmetic task


@pytest.fixture(autouse=True)
def change_to_repository_root(monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)


def train_with_config(config_name, output_directory, **overrides):
    """Return the evaluation rewards before and after training."""
    options = {"config": config_name, "output_dir": str(output_directory), "save_strategy": "no", "eval_steps": 1000}
    run = rlkit.train(rlkit.parse_args(format_flags(options | overrides)))
    return run.evaluations[0]["eval_reward"], run.evaluations[-1]["eval_reward"]


def test_quick_start_learns_and_the_saved_model_reloads(tmp_path):
    options = {"config": "grpo.yaml", "output_dir": str(tmp_path / "run"), "eval_steps": 1000, "max_steps": 15}
    options |= EVALUATION_OPTIONS
    arguments = ["-m", "accelerate.commands.launch", "rlkit.py", *format_flags(options)]
    with PythonProcess(arguments, tmp_path / "launch.log") as trainer:
        trainer.wait_for_exit(timeout=1200)
    initial_reward, final_reward = [metrics["eval_reward"] for metrics in read_jsonl(tmp_path / "run/eval.jsonl")]
    assert initial_reward < 0.4
    assert final_reward >= 0.8
    options = {"model_name_or_path": str(tmp_path / "run"), "max_steps": 0} | EVALUATION_OPTIONS
    reloaded_reward, _ = train_with_config("grpo.yaml", tmp_path / "reloaded", **options)
    assert reloaded_reward == final_reward


def test_online_dpo_learns(tmp_path):
    initial_reward, final_reward = train_with_config("online_dpo.yaml", tmp_path, max_steps=6, **EVALUATION_OPTIONS)
    assert initial_reward < 0.4
    assert final_reward >= 0.6


def test_lora_learns_through_a_server(tmp_path):
    with start_server(SMOLLM2, tmp_path) as server:
        options = get_server_options(server.url) | {"use_peft": True, "learning_rate": 3e-4, "max_steps": 8}
        initial_reward, final_reward = train_with_config("grpo.yaml", tmp_path / "run", **options)
    assert initial_reward < 0.4
    assert final_reward >= 0.7


def test_gpt2_learns_from_a_sentiment_reward_model(tmp_path):
    """The reward is the log-odds of the positive label."""
    subjects = ["The film", "This book", "My day", "The hotel", "Our meal", "The show", "That game", "The trip"]
    arguments = {
        "train_dataset": [{"prompt": f"{subject} was"} for subject in subjects],
        "eval_dataset": [{"prompt": f"{subject} is"} for subject in subjects],
    }
    options = {
        "reward_model_name_or_path": SENTIMENT_MODEL,
        "reward_funcs": [],
        "eval_strategy": "steps",
        "eval_steps": 1000,
        "num_generations": 8,
        "num_generations_eval": 4,
        "prompts_per_step": 2,
        "max_steps": 11,
        "learning_rate": 3e-5,
    }
    initial, final = run_training("gpt2", tmp_path, arguments, **options).evaluations
    assert final["eval_reward"] > initial["eval_reward"] + 3


def test_gsm8k_config_trains_on_local_files(model_directory, tmp_path):
    for split, counts in {"train": (3, 4), "test": (5, 6)}.items():
        rows = [{"question": f"Ann has {n} pens and gets 2. How many now?", "answer": f"#### {n + 2}"} for n in counts]
        (tmp_path / f"gsm8k_{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 8, "max_steps": 1}
    options |= {"model_name_or_path": model_directory, "dataset_name": str(tmp_path)}
    train_with_config("gsm8k.yaml", tmp_path / "run", **options)
    assert [sample["reward"] in (0, 1) for sample in read_jsonl(tmp_path / "run/completions.jsonl")] == [True, True]
