"""Reference implementations of the documented losses: one sample at a time, through the model's own forward pass."""

import copy
import io
import math
import random
import statistics
from contextlib import contextmanager

import torch
from internals import get_master_weights
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import compute_relative_error, run_training

import rlkit


def compute_logprobs(model, processor, prompt, ids, temperature):
    """Return the log-prob of each of `ids` as a continuation of `prompt`."""
    if prompt.images:
        logits = compute_image_prompt_logits(model, processor, prompt, ids)
    else:
        input_ids = torch.tensor([prompt.ids + ids], device=model.device)
        logits = model(input_ids=input_ids).logits[0, len(prompt.ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(ids)), ids]


@sdpa_kernel(SDPBackend.MATH)  # the CUDA kernels of torch 2.11 reject a cloned mask as unaligned
def compute_image_prompt_logits(model, processor, prompt, ids):
    """Prefill and decode separately, as generation does, so that a sampled image placeholder is an ordinary token."""
    images = [Image.open(io.BytesIO(data)).convert("RGB") for data in prompt.images]
    inputs = processor(text=[prompt.text], images=images, add_special_tokens=False, return_tensors="pt")
    prefill = model(**inputs.to(model.device), use_cache=True)
    cache_name = "cache" if "cache" in prefill else "past_key_values"
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):  # recurrent states are updated in place
        decode = model(input_ids=torch.tensor([ids], device=model.device), **{cache_name: prefill[cache_name]})
    base_model = model.get_base_model() if hasattr(model, "peft_config") else model
    base_model.model.rope_deltas = None  # Qwen-VL would apply this prompt's position offset to the next call
    return torch.cat([prefill.logits[0, -1:], decode.logits[0, :-1]])


def iterate_advantages(groups, scale_rewards):
    """Yield (prompt, sample, advantage) for every sample."""
    batch_rewards = [sample.reward for sample in get_samples(groups) if sample.reward is not None]
    for group in groups:
        group_rewards = [sample.reward for sample in group.samples if sample.reward is not None]
        population = batch_rewards if scale_rewards == "batch" else group_rewards
        std = statistics.stdev(population) if len(population) > 1 else 0
        divisor = 1 if scale_rewards == "none" else std + 1e-4
        for sample in group.samples:
            advantage = 0.0 if sample.reward is None else (sample.reward - statistics.mean(group_rewards)) / divisor
            yield group.prompt, sample, advantage


def compute_grpo_loss(get_logprobs, model, old_model, reference_model, groups, config):
    """`get_logprobs(model, prompt, sample, temperature=config.temperature)` returns one log-prob per sampled token."""
    has_logit_filter = config.top_k or config.top_p < 1 or config.min_p or config.repetition_penalty != 1
    token_losses = []
    for prompt, sample, advantage in iterate_advantages(groups, config.scale_rewards):
        lp = get_logprobs(model, prompt, sample)
        lp_old = lp.detach() if old_model is model else get_logprobs(old_model, prompt, sample).detach()
        loss_mask = torch.tensor(sample.mask or [True] * len(lp), device=lp.device)
        loss_mask &= not (config.mask_truncated_completions and sample.finish == "length")

        correction = 1
        if sample.logprobs:
            lp_trainer = get_logprobs(old_model, prompt, sample, 1.0).detach() if has_logit_filter else lp_old
            correction = (lp_trainer - lp.new_tensor(sample.logprobs)).exp().clamp(max=3)[loss_mask]

        log_ratio = (lp - lp_old)[loss_mask]
        is_sequence_level = config.importance_sampling_level == "sequence" and loss_mask.any()
        ratio = log_ratio.mean().exp() if is_sequence_level else log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        token_loss = -correction * torch.minimum(ratio * advantage, clipped_ratio * advantage)
        token_loss = token_loss.expand_as(log_ratio)

        if config.beta:
            reference_log_ratio = (get_logprobs(reference_model, prompt, sample).detach() - lp)[loss_mask]
            kl = (reference_log_ratio.exp() - reference_log_ratio - 1) * log_ratio.exp()
            token_loss = token_loss + config.beta * kl
        token_losses.append(token_loss)

    if config.loss_type == "grpo":
        return sum(loss.sum() / max(1, len(loss)) for loss in token_losses) / len(token_losses)
    if config.loss_type == "dapo":
        token_count = sum(len(loss) for loss in token_losses)
    else:
        token_count = len(token_losses) * config.max_completion_length
    return sum(loss.sum() for loss in token_losses) / max(1, token_count)


def compute_online_dpo_loss(get_logprobs, model, old_model, reference_model, groups, config):
    def compute_log_ratio(prompt, sample):
        return (get_logprobs(model, prompt, sample) - get_logprobs(reference_model, prompt, sample)).sum()

    total_loss = 0
    for group in groups:
        scored_samples = [sample for sample in group.samples if sample.reward is not None]
        rewards = [sample.reward for sample in scored_samples]
        if not rewards or math.isclose(min(rewards), max(rewards)):
            continue
        chosen = scored_samples[rewards.index(max(rewards))]
        rejected = scored_samples[rewards.index(min(rewards))]
        margin = compute_log_ratio(group.prompt, chosen) - compute_log_ratio(group.prompt, rejected)
        if config.loss_type == "sigmoid":
            total_loss += -torch.log(torch.sigmoid(config.beta * margin))
        else:
            total_loss += (margin - 1 / (2 * config.beta)) ** 2
    return total_loss / len(groups)


def get_samples(groups):
    return [sample for group in groups for sample in group.samples]


def rollout_with_noisy_logprobs(run, prompts, sampling):
    """Shorten samples to random lengths from 1, and perturb their log-probs so that some importance weights clip."""
    groups = rlkit.generate(run, prompts, sampling)
    rng = random.Random(run.step)
    for sample in get_samples(groups):
        length = rng.randint(1, 14)
        if length < len(sample.ids):
            sample.ids = sample.ids[:length]
            sample.logprobs = sample.logprobs[:length]
            sample.finish = "stop"
        sample.logprobs = [logprob + rng.gauss(0, 0.7) for logprob in sample.logprobs]
    return rlkit.score(run, groups)


@contextmanager
def record_updates(rollout=None):
    """Yield a rollout for `train`, and a list that receives the groups, weights and gradient of each optimizer step."""
    updates = []
    latest = {}

    def recording_rollout(run, prompts, sampling):
        latest["run"] = run
        latest["groups"] = (rollout or rlkit.sample_and_score)(run, prompts, sampling)
        return latest["groups"]

    def record_update(*_):
        master_weights = get_master_weights(latest["run"])
        weights = {name: tensor.detach().clone() for name, tensor in master_weights.items()}
        gradient = {name: tensor.grad.clone() for name, tensor in master_weights.items()}
        updates.append({"groups": latest["groups"], "weights": weights, "gradient": gradient})

    with register_optimizer_step_pre_hook(record_update):
        yield recording_rollout, updates


def compare_gradients(model_directory, output_directory, arguments=None, rollout=None, **overrides):
    """Train, and recompute the gradient of every optimizer step with the reference loss.

    Return the run, the updates (each with its reference "loss") and the maximum relative error of the gradients.
    """
    with record_updates(rollout) as (recording_rollout, updates):
        arguments = {"rollout": recording_rollout} | (arguments or {})
        run = run_training(model_directory, output_directory, arguments, **{"max_grad_norm": 1e9} | overrides)
    config = run.config
    compute_loss = compute_grpo_loss if config.algorithm == "grpo" else compute_online_dpo_loss

    def copy_model(update):
        model = copy.deepcopy(run.model).float().eval()
        model.load_state_dict(update["weights"], strict=False)
        return model

    def get_logprobs(model, prompt, sample, temperature=config.temperature):
        return compute_logprobs(model, run.processor, prompt, sample.ids, temperature)

    reference_model = copy_model(updates[0]).requires_grad_(False)
    errors = []
    for index, update in enumerate(updates):
        model = copy_model(update)
        if index % config.num_iterations == 0:
            old_model = model
        loss = compute_loss(get_logprobs, model, old_model, reference_model, update["groups"], config)
        loss.backward()
        expected_gradient = {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in model.named_parameters()
            if name in update["gradient"]
        }
        model.requires_grad_(False)
        update["loss"] = loss.item()
        errors.append(compute_relative_error(update["gradient"], expected_gradient))
    assert len(errors) == config.max_steps * config.num_iterations
    assert all(math.isfinite(error) for error in errors)
    return run, updates, max(errors)
