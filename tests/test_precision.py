"""Updates smaller than one bf16 ulp reach the generator and the saved model."""

import internals
import pytest
import torch
from tiny_models import load_model
from training import load_saved_weights, run_training


def test_stochastic_rounding_preserves_a_small_delta_in_expectation():
    torch.manual_seed(0)
    base = (0.02 * torch.randn(2**18)).bfloat16()
    delta = 1e-6 * torch.randn(2**18)

    def compute_preserved_fraction(merged):
        return ((merged.float() - base.float()) @ delta / delta.square().sum()).item()

    assert compute_preserved_fraction((base + delta).bfloat16()) < 0.1
    assert compute_preserved_fraction(internals.round_stochastically(base + delta, 0)) == pytest.approx(1, abs=0.05)
    assert internals.round_stochastically(base.float(), 0).equal(base)


def test_bf16_run_saves_small_updates_and_the_saved_model_evaluates_identically(model_directory, tmp_path):
    model = load_model(model_directory)
    model.model.layers[0].requires_grad_(False)
    options = {"bf16": True, "eval_strategy": "steps", "num_generations_eval": 4}
    run = run_training(model_directory, tmp_path / "run", {"model": model}, learning_rate=1e-6, **options)

    saved_weights = load_model(tmp_path / "run").state_dict()
    for name, initial_tensor in load_saved_weights(model_directory).items():
        changed_fraction = (initial_tensor != saved_weights[name]).float().mean().item()
        if "layers.0" in name:
            assert changed_fraction == 0, name
        else:
            assert changed_fraction > 0.9, name
    assert all(run.model.state_dict()[name].equal(tensor) for name, tensor in saved_weights.items())

    evaluation_run = run_training(str(tmp_path / "run"), tmp_path / "evaluation", max_steps=0, **options)
    assert evaluation_run.evaluations[0]["eval_reward"] == run.evaluations[-1]["eval_reward"]
