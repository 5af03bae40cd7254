"""Record training steps without a custom rollout, which `max_staleness` does not allow."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from reference import get_master_weights
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlkit


@contextmanager
def record_steps():
    """Yield a list that receives the `groups`, initial `weights` and `gradient` of each completed step."""
    steps = []
    original_train_step = rlkit.train_step

    def train_step_and_record(run):
        step = SimpleNamespace()

        def record_update(*_):
            master_weights = get_master_weights(run)
            step.weights = {name: tensor.detach().clone() for name, tensor in master_weights.items()}
            step.gradient = {name: tensor.grad.clone() for name, tensor in master_weights.items()}

        with register_optimizer_step_pre_hook(record_update):
            step.groups, metrics = original_train_step(run)
        steps.append(step)
        return step.groups, metrics

    with mock.patch.object(rlkit, "train_step", train_step_and_record):
        yield steps
