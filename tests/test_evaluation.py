"""Evaluation without training, greedy evaluation, and the sample logs."""

import pytest
import torch
from tasks import create_rows, score_even_tokens
from tiny_models import EOS_ID, load_model
from training import read_jsonl, run_training


@pytest.mark.parametrize(
    "arguments, options",
    [({"eval_dataset": create_rows("test")}, {}), ({}, {"eval_dataset_name": "tasks:create_rows"})],
    ids=["eval_dataset", "eval_dataset_name"],
)
def test_zero_steps_evaluate_without_training_data_and_write_no_model(model_directory, tmp_path, arguments, options):
    run = run_training(
        model_directory, tmp_path, arguments, dataset_name=None, max_steps=0, save_strategy="steps", **options
    )
    assert [metrics["step"] for metrics in read_jsonl(tmp_path / "eval.jsonl")] == [0]
    assert run.history == []
    assert list(tmp_path.rglob("*.safetensors")) == []


def test_eval_temperature_zero_is_greedy(get_tiny_model, tmp_path):
    model_directory = get_tiny_model("llama")
    options = {"max_steps": 0, "eval_strategy": "steps", "dataset_test_split": "test[:3]"}
    run_training(model_directory, tmp_path, eval_temperature=0, num_generations_eval=2, **options)
    model = load_model(model_directory)
    samples = read_jsonl(tmp_path / "eval_completions.jsonl")
    assert len(samples) == 6
    for sample in samples:
        logits = model(torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])).logits
        assert logits[0, len(sample["prompt_ids"]) - 1 : -1].argmax(-1).tolist() == sample["completion_ids"]


def test_sample_logs_have_each_score_and_the_finish_reason(get_tiny_model, tmp_path):
    def score_length(completion_ids):
        return [len(ids) for ids in completion_ids]

    arguments = {"reward_funcs": [score_even_tokens, score_length]}
    options = {"max_steps": 1, "eval_strategy": "steps", "max_completion_length": 30, "reward_weights": [1, 0.5]}
    run_training(get_tiny_model("llama"), tmp_path, arguments, **options)
    training_samples = read_jsonl(tmp_path / "completions.jsonl")
    evaluation_samples = read_jsonl(tmp_path / "eval_completions.jsonl")
    assert [sample["step"] for sample in training_samples] == [1] * 12
    assert [sample["step"] for sample in evaluation_samples] == [0] * 12 + [1] * 12
    assert {sample["finish_reason"] for sample in evaluation_samples} == {"stop", "length"}
    for sample in training_samples + evaluation_samples:
        ids = sample["completion_ids"]
        assert sample["scores"] == {"score_even_tokens": score_even_tokens([ids])[0], "score_length": len(ids)}
        assert sample["finish_reason"] == ("stop" if ids[-1] == EOS_ID else "length")
