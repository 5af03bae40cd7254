"""entropy_coef, and `pack.entropy` in custom losses."""

import internals
import pytest
import reference
import torch
from reference import compare_gradients, get_samples, record_updates
from training import compute_relative_error, run_training
from trl_reference import compute_trl_update

import rlkit


def compute_mean_entropy(model, groups, config):
    entropies = []
    for group in groups:
        for sample in group.samples:
            if config.mask_truncated_completions and sample.finish == "length":
                continue
            input_ids = torch.tensor([group.prompt.ids + sample.ids], device=model.device)
            logits = model(input_ids=input_ids).logits[0, len(group.prompt.ids) - 1 : -1]
            entropy = torch.distributions.Categorical(logits=logits / config.temperature).entropy()
            entropies.append(entropy[torch.tensor(sample.mask or [True] * len(entropy))])
    return torch.cat(entropies).mean()


def add_entropy_to_reference(monkeypatch, coefficient):
    compute_grpo_loss = reference.compute_grpo_loss

    def compute_loss(get_logprobs, model, old_model, reference_model, groups, config):
        loss = compute_grpo_loss(get_logprobs, model, old_model, reference_model, groups, config)
        return loss - coefficient * compute_mean_entropy(model, groups, config)

    monkeypatch.setattr(reference, "compute_grpo_loss", compute_loss)


def sample_with_masks(run, prompts, sampling):
    groups = rlkit.sample_and_score(run, prompts, sampling)
    for sample in get_samples(groups):
        sample.mask = [index % 3 != 1 for index in range(len(sample.ids))]
    return groups


@pytest.mark.parametrize(
    "architecture, is_padded, overrides",
    [
        ("qwen3", False, {"micro_batch_tokens": 40, "temperature": 0.7}),
        ("gemma2", False, {"loss_type": "grpo", "beta": 0.1, "gradient_checkpointing": True}),
        ("qwen3", True, {"loss_type": "dr_grpo", "mask_truncated_completions": True, "max_completion_length": 50}),
    ],
)
def test_entropy_bonus_gradient_matches_reference(
    get_tiny_model, tmp_path, monkeypatch, architecture, is_padded, overrides
):
    """The batch has constant-reward groups, unscored samples and masked tokens."""
    add_entropy_to_reference(monkeypatch, 0.5)
    if is_padded:
        internals.force_padded_layout(monkeypatch)
    options = {"entropy_coef": 0.5, "reward_funcs": ["tasks:score_with_ties"], "prompts_per_step": 5, "max_steps": 1}
    run, (update,), gradient_error = compare_gradients(
        get_tiny_model(architecture), tmp_path, rollout=sample_with_masks, **options | overrides
    )
    assert run.history[0]["frac_reward_zero_std"] > 0
    assert gradient_error < 1e-4
    assert run.history[0]["loss"] == pytest.approx(update["loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, {"loss_type": "grpo", "temperature": 0.7}])
def test_entropy_bonus_gradient_matches_trl(model_directory, tmp_path, overrides):
    options = {"entropy_coef": 0.5, "max_completion_length": 24} | overrides
    with record_updates() as (rollout, updates):
        run = run_training(model_directory, tmp_path, {"rollout": rollout}, max_grad_norm=1e9, max_steps=1, **options)
    (update,) = updates
    expected = compute_trl_update(model_directory, update["weights"], update["groups"], "grpo", **options)
    assert run.history[0]["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert compute_relative_error(update["gradient"], expected["gradient"]) < 1e-4


def test_entropy_bonus_raises_entropy_with_constant_reward(model_directory, tmp_path):
    arguments = {"reward_funcs": lambda completions: [1.0] * len(completions)}
    run = run_training(model_directory, tmp_path, arguments, entropy_coef=1.0, max_steps=6)
    assert run.history[-1]["entropy"] > run.history[0]["entropy"] + 0.05


def create_entropy_loss(**attributes):
    def compute_loss(lp, pack, config):
        sample_losses, metrics = rlkit.grpo_loss(lp, pack, config)
        return sample_losses - 0.5 * pack.per_sample(pack.entropy), metrics

    vars(compute_loss).update(attributes)
    return compute_loss


def test_pack_entropy_is_differentiable_with_needs_entropy(model_directory, tmp_path, monkeypatch):
    add_entropy_to_reference(monkeypatch, 0.5)
    arguments = {"loss": create_entropy_loss(needs_entropy=True)}
    _, _, gradient_error = compare_gradients(model_directory, tmp_path, arguments, max_steps=1, num_iterations=2)
    assert gradient_error < 1e-4


def test_pack_entropy_without_needs_entropy_is_refused(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="needs_entropy = True"):
        run_training(model_directory, tmp_path, {"loss": create_entropy_loss()})
