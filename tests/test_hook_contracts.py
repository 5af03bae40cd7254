"""A hook that breaks its contract gets a RunError that names the hook."""

import math

import pytest
import torch
from tiny_models import load_model
from training import read_jsonl, run_training

import rlkit


class CopyGenerator:
    """Samples one token from its own copy of the model. `transform` alters the checksums that `load` returns."""

    def __init__(self, model_directory, transform):
        self.model = load_model(model_directory).requires_grad_(False)
        self.transform = transform

    def load(self, version, weights):
        parameters = dict(self.model.named_parameters())
        for name, tensor in weights:
            parameters[name].copy_(tensor)
        self.version = version
        return self.transform(rlkit.checksums(parameters.items()))

    def sample(self, prompts, sampling, progress):
        groups = []
        for prompt in prompts:
            logprobs = self.model(torch.tensor([prompt.ids])).logits[0, -1].log_softmax(0)
            tokens = logprobs.exp().multinomial(sampling.n).tolist()
            groups.append([rlkit.Sample([token], [logprobs[token].item()], "stop", self.version) for token in tokens])
        return groups

    def close(self):
        del self.model


@pytest.fixture
def train_with_hooks(model_directory, tmp_path):
    def train(options=None, **hooks):
        return run_training(model_directory, tmp_path, hooks, **options or {})

    return train


def compute_sample_losses(lp, pack):
    return -pack.advantage * pack.per_sample(lp)


# Generators


def test_generator_with_complete_checksums_trains(train_with_hooks, model_directory):
    assert len(train_with_hooks(generator=CopyGenerator(model_directory, dict)).history) == 2


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda checksums: None, id="None"),
        pytest.param(lambda checksums: {"layer 0": checksums["layer 0"]}, id="one layer"),
        pytest.param(lambda checksums: {}, id="empty"),
        pytest.param(lambda checksums: list(checksums.values()), id="list"),
        pytest.param(lambda checksums: checksums | {"layer 1": None}, id="None for one layer"),
    ],
)
def test_generator_with_incomplete_checksums_is_refused(train_with_hooks, model_directory, transform):
    with pytest.raises(rlkit.RunError, match=r"(?s)(?=.*\bload\b).*checksum"):
        train_with_hooks(generator=CopyGenerator(model_directory, transform))


def test_generator_whose_sample_returns_none_is_refused(train_with_hooks, model_directory):
    generator = CopyGenerator(model_directory, dict)
    generator.sample = lambda *_: None
    with pytest.raises(rlkit.RunError, match=r"\bsamples?\b"):
        train_with_hooks(generator=generator)


# Advantages


def test_advantage_hook_is_refused_with_online_dpo(train_with_hooks):
    with pytest.raises(rlkit.RunError, match=r"(?s)(?=.*\badvantage\b).*online_dpo"):
        train_with_hooks({"algorithm": "online_dpo"}, advantage=lambda rewards, config: rewards)


@pytest.mark.parametrize(
    "advantage",
    [
        pytest.param(lambda rewards, config: rewards[..., None].expand(-1, -1, 10), id="per token"),
        pytest.param(lambda rewards, config: rewards.flatten(), id="flat"),
        pytest.param(lambda rewards, config: rewards[:, :1], id="per group"),
        pytest.param(lambda rewards, config: None, id="None"),
        pytest.param(lambda rewards, config: rewards * math.nan, id="NaN"),
    ],
)
def test_invalid_advantages_are_refused(train_with_hooks, advantage):
    with pytest.raises(rlkit.RunError, match=r"\badvantage"):
        train_with_hooks(advantage=advantage)


# Losses


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda lp, pack, config: (compute_sample_losses(lp, pack).mean(), {}), id="scalar"),
        pytest.param(lambda lp, pack, config: (compute_sample_losses(lp, pack).mean()[None], {}), id="one element"),
        pytest.param(lambda lp, pack, config: (compute_sample_losses(lp, pack)[:, None], {}), id="column"),
        pytest.param(lambda lp, pack, config: (-lp, {}), id="per token"),
        pytest.param(lambda lp, pack, config: compute_sample_losses(lp, pack), id="no metrics"),
        pytest.param(lambda lp, pack, config: (compute_sample_losses(lp.detach(), pack), {}), id="detached"),
    ],
)
def test_invalid_loss_is_refused(train_with_hooks, loss):
    with pytest.raises(rlkit.RunError, match=r"\bloss\b"):
        train_with_hooks(loss=loss)


@pytest.mark.parametrize("value", [0.25, torch.tensor(0.25)], ids=["float", "tensor"])
def test_scalar_loss_metric_is_logged_or_refused(train_with_hooks, value):
    try:
        run = train_with_hooks(loss=lambda lp, pack, config: (compute_sample_losses(lp, pack), {"custom": value}))
    except rlkit.RunError as error:
        assert "custom" in str(error)
    else:
        assert run.history[0]["custom"] == pytest.approx(0.25)


def test_loss_metric_with_wrong_length_is_refused(train_with_hooks):
    with pytest.raises(rlkit.RunError, match="custom"):
        train_with_hooks(loss=lambda lp, pack, config: (compute_sample_losses(lp, pack), {"custom": lp[1:]}))


def test_loss_metric_with_built_in_name_is_refused(train_with_hooks):
    with pytest.raises(rlkit.RunError, match=r"\breward\b"):
        train_with_hooks(loss=lambda lp, pack, config: (compute_sample_losses(lp, pack), {"reward": lp}))


# Rollouts


def test_rollout_without_groups_is_skipped_or_refused(train_with_hooks):
    try:
        run = train_with_hooks(rollout=lambda run, prompts, sampling: [])
    except rlkit.RunError as error:
        assert "rollout" in str(error)
    else:
        assert [metrics["trained_tokens"] for metrics in run.history] == [0, 0]


def return_samples(run, prompts, sampling):
    return [group.samples for group in rlkit.sample_and_score(run, prompts, sampling)]


def return_long_mask(run, prompts, sampling):
    groups = rlkit.sample_and_score(run, prompts, sampling)
    for sample in groups[0].samples:
        sample.mask = [True] * (len(sample.ids) + 1)
    return groups


def append_token_without_logprob(run, prompts, sampling):
    groups = rlkit.sample_and_score(run, prompts, sampling)
    for sample in groups[0].samples:
        sample.ids.append(12)
    return groups


@pytest.mark.parametrize("rollout", [lambda *_: None, return_samples, return_long_mask, append_token_without_logprob])
def test_invalid_rollout_result_is_refused(train_with_hooks, rollout):
    with pytest.raises(rlkit.RunError, match=r"\brollout\b"):
        train_with_hooks(rollout=rollout)


def test_rollout_logs_custom_metric(train_with_hooks, tmp_path):
    def rollout(run, prompts, sampling):
        run.log_metric("custom", run.step)
        run.log_metric("custom", run.step + 1)
        return rlkit.sample_and_score(run, prompts, sampling)

    train_with_hooks(rollout=rollout)
    assert [metrics["custom"] for metrics in read_jsonl(tmp_path / "metrics.jsonl")] == [0.5, 1.5]
