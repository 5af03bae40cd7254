"""Seeded CPU runs reproduce the metrics of release 0.1.0, stored in data/golden.json."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import load_model
from training import run_training

GOLDEN_PATH = Path(__file__).parent / "data/golden.json"
CASES = {
    "grpo_with_beta": {"beta": 0.1, "num_iterations": 2, "temperature": 0.8, "epsilon": 0.02},
    "online_dpo": {"algorithm": "online_dpo"},
    "lora": {"use_peft": True, "learning_rate": 1e-3, "loss_type": "grpo", "system_prompt": "w1"},
    "images": {"dataset_name": "tasks:create_image_rows"},
}
COMPARED_METRICS = ["reward", "completions/mean_length", "trained_tokens", "loss", "grad_norm", "entropy", "kl"]


def compute_metrics(case_name, get_tiny_model, output_directory):
    """The weights come from NumPy's legacy generator, whose stream is the same in every version."""
    model_directory = get_tiny_model("qwen2_5_vl" if case_name == "images" else "qwen3")
    model = load_model(model_directory)
    for name, parameter in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.08, parameter.shape)
        parameter.data = torch.from_numpy(values).float() + ("norm" in name)
    options = {"max_steps": 3, "learning_rate": 1e-4, "reward_funcs": ["tasks:score_with_ties"], "prompts_per_step": 5}
    run = run_training(model_directory, output_directory, {"model": model}, **options | CASES[case_name])
    return [{key: metrics[key] for key in COMPARED_METRICS if key in metrics} for metrics in run.history]


@pytest.mark.parametrize("case_name", CASES)
def test_seeded_run_matches_golden_metrics(case_name, get_tiny_model, tmp_path):
    expected = json.loads(GOLDEN_PATH.read_text())[case_name]
    actual = compute_metrics(case_name, get_tiny_model, tmp_path)
    assert actual == [pytest.approx(metrics, rel=2e-3, abs=1e-5) for metrics in expected]
