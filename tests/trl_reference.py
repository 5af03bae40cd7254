"""TRL's loss and gradient for fixed samples.

Online DPO requires TRL 1.20, so it runs in a subprocess: `python trl_reference.py CASES.pt RESULTS.pt`.
"""

import sys
import tempfile
from unittest import mock

import datasets
import torch
import trl
from tiny_models import create_tokenizer
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_pre_hook

TRAINER_OPTIONS = {
    "max_steps": 1,
    "max_grad_norm": 1e9,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "gradient_checkpointing": False,
}


def pad_ids(sequences, padding_side):
    """Return the padded ids and their attention mask."""
    tensors = [torch.tensor(ids) for ids in sequences]
    masks = [torch.ones_like(tensor) for tensor in tensors]
    return [pad_sequence(rows, batch_first=True, padding_side=padding_side) for rows in (tensors, masks)]


def get_trainer_arguments(groups, samples):
    return {
        "train_dataset": datasets.Dataset.from_list([{"prompt": "w1"}] * len(groups)),
        "reward_funcs": lambda **_: [sample.reward for sample in samples],
        "processing_class": create_tokenizer(),
    }


def create_grpo_trainer(model_directory, groups, options):
    samples = [sample for group in groups for sample in group.samples]
    rollout = {
        "prompt_ids": [group.prompt.ids for group in groups for _ in group.samples],
        "completion_ids": [sample.ids for sample in samples],
        "logprobs": None,
    }
    batch_size = len(samples) // options.get("steps_per_generation", 1)
    config = trl.GRPOConfig(**options, num_generations=len(groups[0].samples), per_device_train_batch_size=batch_size)
    arguments = get_trainer_arguments(groups, samples)
    return trl.GRPOTrainer(model_directory, args=config, rollout_func=lambda *_: rollout, **arguments)


def create_online_dpo_trainer(model_directory, groups, options):
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    # TRL's batch has the first sample of every prompt, and then the second sample of every prompt.
    samples = [group.samples[index] for index in range(2) for group in groups]
    prompt_ids = [group.prompt.ids for group in groups] * 2
    completion_ids = [sample.ids for sample in samples]
    config = OnlineDPOConfig(**options, per_device_train_batch_size=len(groups), temperature=1.0)
    trainer = OnlineDPOTrainer(model_directory, args=config, **get_trainer_arguments(groups, samples))
    trainer._generate = lambda *_: (*pad_ids(prompt_ids, "left"), *pad_ids(completion_ids, "right"), None)
    return trainer


def compute_trl_update(model_directory, weights, groups, algorithm, **options):
    """Take one step from `weights`. The model in `model_directory` is the KL reference."""
    create_trainer = create_grpo_trainer if algorithm == "grpo" else create_online_dpo_trainer
    gradient = {}
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = create_trainer(model_directory, groups, options | TRAINER_OPTIONS | {"output_dir": output_directory})
        trainer.model.load_state_dict(weights, strict=False)

        def record_gradient(*_):
            gradient.update({name: parameter.grad.clone() for name, parameter in trainer.model.named_parameters()})

        with register_optimizer_step_pre_hook(record_gradient):
            loss = trainer.train().training_loss
    return {"loss": loss, "gradient": gradient, "trl_version": trl.__version__}


def compute_trl_mini_batch_updates(model_directory, groups, **options):
    """Take all optimizer steps of one rollout, in sample order. Return each step's gradient, and the final weights."""
    gradients = []
    with tempfile.TemporaryDirectory() as output_directory:
        update_count = options["steps_per_generation"] * options.get("num_iterations", 1)
        options = TRAINER_OPTIONS | options | {"output_dir": output_directory, "max_steps": update_count}
        trainer = create_grpo_trainer(model_directory, groups, options)

        def record_gradient(*_):
            gradients.append({name: parameter.grad.clone() for name, parameter in trainer.model.named_parameters()})

        with (
            mock.patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch),
            register_optimizer_step_pre_hook(record_gradient),
        ):
            trainer.train()
    return gradients, trainer.model.state_dict()


if __name__ == "__main__":
    cases = torch.load(sys.argv[1], weights_only=False)
    torch.save([compute_trl_update(**case) for case in cases], sys.argv[2])
