"""Online RL for language models: GRPO and Online DPO.

    accelerate launch rlkit.py --config grpo.yaml --learning_rate 3e-6
    run = rlkit.train(rlkit.Config(model_name_or_path=...), reward_funcs=[reward], train_dataset=rows)

    prompts -> generator -> samples -> rewards -> advantages or pairs -> packs -> log-probs -> loss -> update
                  ^                                                                                    |
                  +------------------------------------ weights ---------------------------------------+

Part I is the algorithm: 1 config, 2 records, 3 training loop, 4 advantages and losses, 5 rollouts.
Part II is the runtime: 6 rewards, 7 packing and log-probs, 8 model and optimizer, 9 generators, 10 weight sync,
11 data, 12 memory plan, 13 distributed, 14 logs and checkpoints, 15 setup and CLI.

Differences from the papers: GRPO normalizes by the step's token count (DAPO), has no KL term unless `beta` > 0, and
applies truncated importance sampling between generator and trainer. Online DPO skips tied pairs.

Shapes: G groups, S samples in a pack, T input tokens, N loss tokens, V vocabulary size. `lp` is a log-probability.
"""

from __future__ import annotations

import argparse
import asyncio
import copy
import csv
import difflib
import enum
import faulthandler
import gc
import heapq
import importlib.util
import inspect
import io
import ipaddress
import itertools
import json
import logging
import math
import mmap
import os
import random
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Protocol
from unittest import mock
from urllib.parse import urlsplit
from urllib.request import urlopen

import filelock
import numpy as np
import psutil
import pydantic
import requests
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
import xxhash
from PIL import Image, ImageOps
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from ruamel import yaml
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from tqdm.auto import tqdm

type Row = dict[str, Any]
type Metrics = dict[str, float | None]
type Weights = Iterable[tuple[str, Tensor]]
type Progress = Callable[[], None]  # resets the stall timer
type RolloutFunction = Callable[[Run, list[Prompt], Sampling], list[Group]]
type AdvantageFunction = Callable[[Tensor, Config], Tensor]
type LossFunction = Callable[[Tensor, Pack, Config], tuple[Tensor, dict[str, Tensor]]]

MAX_IMPORTANCE_WEIGHT = 3.0  # upper bound of `Pack.correction`
ADVANTAGE_EPSILON = 1e-4  # added to the reward standard deviation
UNSET: Any = None  # default of the tensor fields that the step sets before it calls the loss


class RunError(Exception):
    """An error with a complete user-facing message. The CLI prints it without a traceback."""


# 1. Config ############################################################################################################


def define_option(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


Strings = Annotated[list[str], pydantic.BeforeValidator(lambda raw: [raw] if isinstance(raw, str) else raw or [])]
Schedule = Literal["no", "steps", "epoch"]
SchedulerType = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr"]


class Config(pydantic.BaseModel, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True):
    """All options of a run. An option that exists in TRL has TRL's name."""

    # Model and rewards
    algorithm: Literal["grpo", "online_dpo"] = define_option("grpo", "Selects the sample weighting and the loss.")
    model_name_or_path: str | None = define_option(None, "Hub id or directory of a model or a LoRA adapter.")
    model_revision: str | None = define_option(None, "Branch, tag or commit of a Hub model.")
    processor_kwargs: dict[str, Any] = define_option({}, "Options of a vision processor, such as max_pixels.")
    trust_remote_code: bool = define_option(False, "Allow code shipped with the model or the reward model.")
    reward_funcs: Strings = define_option([], "Reward functions, each file.py:name or module:name.")
    reward_model_name_or_path: str | None = define_option(None, "Sequence classifier used as an additional reward.")
    reward_weights: list[float] | None = define_option(None, "One per function, then the reward model. Default 1.")
    overlap_rewards: bool = define_option(False, "Score samples as they finish. A call then sees any subset of a step.")
    frozen_models: dict[str, str] = define_option({}, "Name-to-model map. A loss reads pack.lp_frozen[name].")

    # Data
    dataset_name: str | None = define_option(None, "Hub id, file, directory or file.py:name.")
    dataset_config: str | None = define_option(None, "Subset of a Hub dataset.")
    dataset_train_split: str = define_option("train", "Training split, optionally sliced: train[:80%].")
    dataset_test_split: str = define_option("test", "Evaluation split, optionally sliced.")
    eval_dataset_name: str | None = define_option(None, "Source of the evaluation split. Default dataset_name.")
    dataset_prompt_column: str = define_option("prompt", "Column that holds text or chat messages.")
    shuffle_dataset: bool = define_option(True, "Shuffle the training prompts in each epoch.")
    system_prompt: str | None = define_option(None, "Default system message. Converts text prompts to chats.")
    chat_template: str | None = define_option(None, "Jinja text or file that replaces the model's chat template.")
    chat_template_kwargs: dict[str, Any] = define_option({}, "Chat template variables, such as enable_thinking.")

    # Batch
    prompts_per_step: PositiveInt | None = define_option(None, "Global prompt batch size. Default 8.")
    num_generations: PositiveInt = define_option(8, "Samples per prompt. Default 2 for online_dpo.")
    micro_batch_tokens: PositiveInt | None = define_option(None, "Tokens per pack; memory only. Default: what fits.")
    per_device_train_batch_size: PositiveInt | None = define_option(None, "TRL's alternative to prompts_per_step.")
    gradient_accumulation_steps: PositiveInt | None = define_option(None, "Multiplies per_device_train_batch_size.")
    steps_per_generation: PositiveInt | None = define_option(None, "TRL's device batches per rollout.")
    generation_batch_size: PositiveInt | None = define_option(None, "TRL's samples per rollout.")
    per_device_eval_batch_size: PositiveInt | None = define_option(None, "Evaluation prompts per rank. Default 256.")

    # Sampling
    max_completion_length: PositiveInt = define_option(256, "Maximum generated tokens per sample.")
    temperature: float = define_option(1.0, "Divides the logits in generation and in training.", ge=0.01)
    top_p: float = define_option(1.0, "Nucleus sampling threshold.", gt=0, le=1)
    top_k: NonNegativeInt = define_option(0, "Top-k sampling. 0 disables it.")
    min_p: float = define_option(0.0, "Minimum probability relative to the most likely token.", ge=0, le=1)
    repetition_penalty: PositiveFloat = define_option(1.0, "Above 1, penalizes tokens that already appeared.")
    stop: Strings = define_option([], "Stop strings. The sample includes them.")
    vllm_structured_outputs_regex: str | None = define_option(None, "Constrains every sample. Requires vLLM.")

    # Loss
    loss_type: Literal["dapo", "grpo", "dr_grpo", "sigmoid", "ipo"] = define_option(
        "dapo", "GRPO's normalizer, or online_dpo's loss (default sigmoid)."
    )
    beta: NonNegativeFloat = define_option(0.0, "KL coefficient. Default 0.1 for online_dpo.")
    entropy_coef: float = define_option(0.0, "GRPO subtracts this multiple of the mean token entropy from the loss.")
    epsilon: PositiveFloat = define_option(0.2, "The ratio's lower clip bound is 1 - epsilon.")
    epsilon_high: PositiveFloat | None = define_option(None, "The upper bound is 1 + epsilon_high. Default epsilon.")
    scale_rewards: Literal["group", "batch", "none"] = define_option("group", "Scope of the reward std divisor.")
    num_iterations: PositiveInt = define_option(1, "Passes over each rollout.")
    num_mini_batches: PositiveInt = define_option(1, "Optimizer steps per pass, each on a part of the rollout.")
    importance_sampling_level: Literal["token", "sequence"] = define_option("token", "sequence selects GSPO.")
    mask_truncated_completions: bool = define_option(False, "Exclude truncated samples from the GRPO loss.")
    missing_eos_penalty: NonNegativeFloat | None = define_option(None, "Subtracted from a truncated sample's reward.")

    # Generator
    use_vllm: bool | None = define_option(None, "Generate with vLLM, not transformers. Default: true with a GPU.")
    vllm_mode: Literal["colocate", "server"] = define_option("colocate", "vLLM in this process, or server.py.")
    vllm_enable_sleep_mode: bool | None = define_option(None, "Free vLLM's memory in updates. Default: if needed.")
    vllm_gpu_memory_utilization: float | None = define_option(None, "vLLM's GPU memory fraction.", gt=0, le=1)
    vllm_max_model_length: PositiveInt | None = define_option(None, "Maximum prompt plus completion length.")
    vllm_tensor_parallel_size: PositiveInt = define_option(1, "Ranks per colocated engine.")
    vllm_engine_kwargs: dict[str, Any] = define_option({}, "Passed to vllm.LLM, such as enforce_eager.")
    vllm_server_base_url: str | None = define_option(None, "Server URL. Overrides host and port.")
    vllm_server_host: str = define_option("127.0.0.1", "Server host.")
    vllm_server_port: int = define_option(8000, "Server port.", ge=1, le=65535)
    vllm_server_timeout: PositiveFloat = define_option(300.0, "Seconds to wait for an unresponsive server.")
    vllm_server_allow_http: bool = define_option(False, "Allow the API key over plain HTTP to a public address.")
    stall_timeout: PositiveFloat = define_option(600.0, "Seconds without progress after which the run fails.")
    max_staleness: int = define_option(0, "Steps of rollouts to prefetch. Off-policy if above 0.", ge=0, le=8)
    max_logp_difference: PositiveFloat | None = define_option(None, "Log-prob check limit. Default 0.15; 0.01 in fp32.")

    # Training
    learning_rate: NonNegativeFloat = define_option(1e-6, "Peak AdamW learning rate. Use about 1e-5 with LoRA.")
    lr_scheduler_type: SchedulerType = define_option("constant", "Schedule after warmup.")
    lr_scheduler_kwargs: dict[str, float] = define_option({}, "min_lr or min_lr_rate, for cosine_with_min_lr.")
    warmup_steps: NonNegativeFloat = define_option(0, "Steps of linear warmup. Below 1, a fraction of all steps.")
    adam_beta1: float = define_option(0.9, "AdamW first moment decay.", ge=0, lt=1)
    adam_beta2: float = define_option(0.999, "AdamW second moment decay.", ge=0, lt=1)
    adam_epsilon: PositiveFloat = define_option(1e-8, "AdamW denominator offset.")
    weight_decay: NonNegativeFloat = define_option(0.0, "AdamW weight decay, applied to matrices only.")
    max_grad_norm: PositiveFloat = define_option(1.0, "Gradient clipping threshold (L2 norm).")
    max_steps: NonNegativeInt | None = define_option(None, "Overrides num_train_epochs. 0 only evaluates.")
    num_train_epochs: PositiveFloat = define_option(1.0, "Passes over the training prompts.")
    bf16: bool | None = define_option(None, "Compute in bf16. Default: true on Ampere or later GPUs.")
    gradient_checkpointing: bool | None = define_option(None, "Recompute activations. Default: if needed.")
    use_peft: bool = define_option(False, "Train a new LoRA adapter.")
    lora_r: PositiveInt = define_option(16, "LoRA rank.")
    lora_alpha: PositiveInt = define_option(32, "The adapter is scaled by lora_alpha / lora_r.")
    lora_target_modules: Strings = define_option([], "Modules to adapt. Default: the decoder's linear layers.")
    seed: int = define_option(42, "Seeds prompt order, sampling and adapter initialization.", ge=0, lt=2**32)

    # Logs and checkpoints
    output_dir: str | None = define_option(None, "Run directory. Default: a new one under runs/.")
    run_name: str | None = define_option(None, "Name of the default run directory and of the wandb run.")
    report_to: Literal["wandb", "none"] | None = define_option(None, "Also send the metrics to wandb.")
    logging_steps: PositiveInt = define_option(10, "Steps between printed lines. metrics.jsonl has every step.")
    log_completions: bool = define_option(False, "Write every sample to [eval_]completions.jsonl.")
    eval_strategy: Schedule = define_option("no", "Unless no, evaluate before, during and after training.")
    eval_steps: PositiveInt | None = define_option(None, "Steps between evaluations. Default logging_steps.")
    eval_temperature: NonNegativeFloat | None = define_option(None, "0 is greedy. Default temperature.")
    num_generations_eval: PositiveInt = define_option(1, "Samples per evaluation prompt.")
    save_strategy: Schedule = define_option("steps", "When to write checkpoints.")
    save_steps: PositiveInt | None = define_option(None, "Steps between checkpoints. Default: every 10 minutes.")
    save_total_limit: PositiveInt | None = define_option(2, "Checkpoints to keep. null keeps all.")
    resume_from_checkpoint: bool | Path = define_option(False, "true resumes output_dir. A checkpoint path forks.")

    _ignored_keys: list[str] = []  # TRL options without an effect

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _validate_options(cls, options: object, validate: Callable[[object], Config]) -> Config:
        return validate_options(cls, options, validate)


# 2. Records ###########################################################################################################


@dataclass
class Prompt:
    ids: list[int]
    seed: int = 0
    images: list[bytes] = field(default_factory=list)  # encoded image files
    text: str = ""  # set only with images: the prompt before placeholder expansion
    row: Row = field(default_factory=dict)  # the dataset row; row["prompt"] is the text or the messages
    index: int = -1  # in `Run.train_prompts` or `Run.eval_prompts`


@dataclass
class Sampling:
    n: int = 1
    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: list[str] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    regex: str | None = None

    @property
    def logprob_temperature(self) -> float:
        """Temperature of `Sample.logprobs`. It is 1 with any filter, since the trainer cannot reproduce filters."""
        is_filtered = self.top_p < 1 or self.top_k > 0 or self.min_p > 0 or self.repetition_penalty != 1
        return 1.0 if is_filtered or self.temperature < 0.01 else self.temperature


@dataclass
class Sample:
    ids: list[int]  # includes the EOS token, if one was sampled
    logprobs: list[float] | None  # from the generator; None with constrained decoding
    finish: Literal["stop", "length"]
    version: str  # weight version at the first token
    mask: list[bool] | None = None  # False excludes a token, such as tool output, from the loss
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)  # unweighted, by reward function name
    advantage: float = 0.0
    weight: float = 0.0  # coefficient of this sample's summed loss
    completion: Text | None = None  # replaces the decoded text, for example with a list of messages
    extras: Row = field(default_factory=dict)  # passed to reward functions like dataset columns, and logged


@dataclass
class Group:
    prompt: Prompt
    samples: list[Sample]
    engine_index: int = 0  # the rank or server replica that generated the samples
    staleness: int = 0  # steps since generation began


@dataclass
class Pack:
    """One micro-batch, as a loss function sees it. `inputs` holds the token layout, which only `Policy` reads."""

    inputs: PackedInputs
    owner: Tensor  # (N,) sample index of each loss token
    advantage: Tensor  # (S,)
    weight: Tensor  # (S,)
    lp_sampler: Tensor  # (N,) from the generator
    has_lp_sampler: Tensor  # (N,) False with constrained decoding
    lp_old: Tensor = UNSET  # (N,) under the weights at the start of the step
    lp_ref: Tensor = UNSET  # (N,) under the initial weights; set if beta > 0
    correction: Tensor = UNSET  # (N,) truncated importance weight, trainer / generator
    lp_frozen: dict[str, Tensor] = field(default_factory=dict)  # (N,) under each of `Config.frozen_models`
    differentiable_entropy: Tensor | None = None

    @property
    def entropy(self) -> Tensor:
        """(N,) entropy of the policy at each loss token."""
        if self.differentiable_entropy is None:
            raise RunError("pack.entropy requires `needs_entropy = True` on the loss function.")
        return self.differentiable_entropy

    def per_sample(self, values: Tensor) -> Tensor:
        """Sum (N,) token values to (S,)."""
        return values.new_zeros(len(self.weight)).index_add(0, self.owner, values)


@dataclass(kw_only=True)
class Run:
    """The argument of rollout functions and the result of `train`. No Part II component receives it."""

    config: Config
    sampling: Sampling
    train_prompts: list[Prompt]
    eval_prompts: list[Prompt]
    prompts_per_step: int
    total_steps: int
    model: transformers.PreTrainedModel
    processor: Processor  # a tokenizer, or a vision model's processor
    output_dir: Path
    start_time: datetime  # the date that chat templates print; a resumed run keeps it
    history: list[Metrics]  # one entry per step
    evaluations: list[Metrics]
    log_metric: Callable[[str, float | None], None]  # the step's metrics get the mean of each name's values

    rollout: RolloutFunction
    advantage: AdvantageFunction
    loss: LossFunction

    policy: Policy
    frozen_policies: dict[str, Policy]
    optimizer: MasterWeightOptimizer
    generator: Generator
    weight_sync: WeightSync
    rewards: RewardRunner
    logger: MetricLogger
    checkpointer: Checkpointer
    watchdog: Watchdog

    step: int  # completed steps
    position: int  # prompts consumed
    state: Row  # for rollout functions; JSON-serializable, and saved in checkpoints
    evaluating: bool = False

    @property
    def version(self) -> str:
        return self.weight_sync.version


# 3. Training loop #####################################################################################################


def train(
    config: Config,
    *,
    reward_funcs: RewardFunction | Sequence[RewardFunction | str] | None = None,
    train_dataset: Iterable[Row] | None = None,
    eval_dataset: Iterable[Row] | None = None,
    model: transformers.PreTrainedModel | None = None,
    processing_class: Processor | None = None,
    generator: Generator | None = None,
    rollout: RolloutFunction | None = None,
    advantage: AdvantageFunction | None = None,
    loss: LossFunction | None = None,
) -> Run:
    """Train, save the model to `output_dir`, and release the generator and the optimizer."""
    # The defaults are resolved at call time, so that a notebook cell can redefine them.
    default_loss = grpo_loss if config.algorithm == "grpo" else online_dpo_loss
    hooks = Hooks(rollout or sample_and_score, advantage or group_advantages, loss or default_loss)
    inputs = RunInputs(reward_funcs, train_dataset, eval_dataset, model, processing_class, generator)
    with open_run(config, hooks, inputs) as run:
        evaluate_if_due(run)
        for _ in run.logger.track_steps(run.step, run.total_steps):
            run.checkpointer.save_if_due(is_due(run, config.save_strategy, config.save_steps))
            groups, metrics = train_step(run)
            run.step += 1
            run.position += run.prompts_per_step
            run.checkpointer.mark_step_complete(run.step, run.position, run.state)
            run.logger.log_step(run.step, run.total_steps, groups, metrics)
            evaluate_if_due(run)
        run.checkpointer.save_final_model()
    return run


def train_step(run: Run) -> tuple[list[Group], Metrics]:
    """Generate and score one batch, then update the policy. All ranks see all groups."""
    config = run.config
    run.watchdog.start_step_timer()
    seed_global_rngs(config, run.step)
    prompts = get_prompt_batch(run.train_prompts, run.position, run.prompts_per_step, config)

    run.weight_sync.sync_if_outdated(run.step)
    prefetch_rollouts(run)
    probe_groups = generate_probe_groups(run, prompts)
    groups = collect_rollouts(run, prompts, run.sampling, run.rollout)
    run.rewards.check_rewards_exist(groups)

    with run.watchdog.track_phase("update", min_timeout=run.policy.compile_timeout):
        run.generator.sleep()
        if config.algorithm == "grpo":
            assign_advantages(groups, run.advantage, config)
            assign_loss_weights(groups, config)
            parts = split_into_mini_batches(groups, get_mini_batch_count(config))
            train_groups = [select_samples_with_gradient(part, run.loss, config) for part in parts]
        else:
            train_groups = [select_preference_pairs(groups)]
        mini_batches = [run.policy.build_packs(train_groups[0], probe_candidates=probe_groups + groups)]
        mini_batches += [run.policy.build_packs(part) for part in train_groups[1:]]
        accumulator = MetricAccumulator()
        set_fixed_logprobs(run, mini_batches, accumulator)
        token_count = sum(count_loss_tokens(sample, config) for sample in list_samples(groups)) / len(mini_batches)
        schedule = mini_batches * config.num_iterations
        update_metrics = [update_policy(run, packs, token_count, accumulator) for packs in schedule]

    metrics = compute_rollout_metrics(groups, config) | run.rewards.pop_metrics() | average_metrics(update_metrics)
    metrics["trained_tokens"] = sum(map(count_tokens, train_groups))
    return groups, metrics | run.generator.get_metrics() | run.watchdog.get_step_times()


def update_policy(run: Run, packs: list[Pack], token_count: float, accumulator: MetricAccumulator) -> Metrics:
    """Accumulate the gradient over `packs`, validate it, and take one optimizer step."""
    for pack in packs:
        output = run.policy(pack)
        if pack.lp_old is UNSET:  # the weights are still those that generated, so this pass yields lp_old
            set_old_logprobs(pack, output, accumulator)
        pack.differentiable_entropy = output.entropy if run.policy.needs_entropy else None
        sample_losses, loss_metrics = check_loss_result(run.loss(output.lp, pack, run.config), pack)
        loss = (pack.weight * sample_losses).sum()  # weights are global, so packing cannot change the gradient
        if run.config.entropy_coef:
            entropy_sum = (pack.per_sample(pack.entropy) * (pack.weight > 0)).sum()
            loss = loss - run.config.entropy_coef * entropy_sum / max(1, token_count)
        run.optimizer.backward(loss)
        accumulator.add_loss_metrics(pack, loss, loss_metrics)

    grad_norm = run.optimizer.clip_gradients(run.config.max_grad_norm)
    metrics, difference_by_engine = accumulator.reduce_across_ranks(run.watchdog.process_group)
    run.checkpointer.begin_update(partial(check_update, run, difference_by_engine, grad_norm))

    learning_rate = get_learning_rate(run.config, run.step, run.total_steps)
    run.optimizer.step(learning_rate)
    run.weight_sync.mark_outdated()
    return metrics | {"grad_norm": grad_norm, "learning_rate": learning_rate}


@torch.no_grad()
def set_fixed_logprobs(run: Run, mini_batches: list[list[Pack]], accumulator: MetricAccumulator) -> None:
    """Compute the log-probs that stay constant during a step. The first mini-batch gets lp_old from its update."""
    packs = list(itertools.chain(*mini_batches))
    for pack in packs:
        pack.lp_frozen = {name: policy(pack).lp for name, policy in run.frozen_policies.items()}
    if run.config.beta:
        with run.optimizer.use_reference_weights():
            for pack in packs:
                pack.lp_ref = run.policy(pack).lp
    for pack in itertools.chain(*mini_batches[1:]):
        set_old_logprobs(pack, run.policy(pack), accumulator)


def set_old_logprobs(pack: Pack, output: PolicyOutput, accumulator: MetricAccumulator) -> None:
    logprob_difference = torch.where(pack.has_lp_sampler, output.lp_for_sampler - pack.lp_sampler, 0)  # (N,)
    pack.lp_old = output.lp.detach()
    pack.correction = logprob_difference.exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
    accumulator.add_sampler_metrics(pack, logprob_difference, output.entropy)


def check_update(run: Run, difference_by_engine: dict[int, float], grad_norm: float) -> None:
    limit = run.config.max_logp_difference or (0.01 if run.policy.dtype == torch.float32 else 0.15)
    for engine_index, difference in difference_by_engine.items():
        if not difference <= limit:
            raise RunError(
                f"The generator and the trainer disagree at step {run.step + 1}: the log-probs of engine {engine_index}"
                f" differ by {difference:.3g} on average (max_logp_difference={limit}). No update was made."
                " Check for a different model, dtype or quantization in the engine, or weights lost during sleep."
            )
    if not math.isfinite(grad_norm):
        raise RunError(
            f"The gradient at step {run.step + 1} is not finite. No update was made."
            " Check the reward scale, the learning rate, the loss, and the advantage function."
        )


# 4. Advantages and losses #############################################################################################


def group_advantages(rewards: Tensor, config: Config) -> Tensor:
    """Map (G, n) rewards to advantages. NaN marks an unscored sample: it is ignored and gets advantage 0."""
    mean = rewards.nanmean(1, keepdim=True)  # (G, 1)
    advantages = (rewards - mean).masked_fill(are_rewards_equal(rewards, mean), 0).nan_to_num(0)
    if config.scale_rewards == "none":
        return advantages
    population = rewards if config.scale_rewards == "group" else rewards.flatten()
    return advantages / (compute_nan_std(population) + ADVANTAGE_EPSILON)


def grpo_loss(lp: Tensor, pack: Pack, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the summed loss of each sample (S,) and per-token metrics (N,)."""
    log_ratio = lp - pack.lp_old  # (N,)
    if config.importance_sampling_level == "sequence":
        token_counts = pack.per_sample(torch.ones_like(lp))  # (S,)
        ratio = (pack.per_sample(log_ratio) / token_counts)[pack.owner].exp()  # (N,)
    else:
        ratio = log_ratio.exp()  # (N,)

    advantage = pack.advantage[pack.owner]  # (N,)
    clipped_ratio = ratio.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
    token_loss = -pack.correction * torch.minimum(ratio * advantage, clipped_ratio * advantage)  # (N,)
    metrics = {"clip_ratio/region_mean": clipped_ratio * advantage < ratio * advantage}

    if config.beta:
        metrics["kl"] = estimate_kl(lp, pack.lp_ref) * log_ratio.exp()  # (N,)
        token_loss = token_loss + config.beta * metrics["kl"]
    return pack.per_sample(token_loss), metrics


# Without beta or entropy_coef, zero-advantage samples skip the forward pass. Remove this line if you add a term, such
# as a likelihood bonus, whose gradient is nonzero at advantage 0.
grpo_loss.needs_advantage = True  # type: ignore[attr-defined]


def online_dpo_loss(lp: Tensor, pack: Pack, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    """Samples alternate chosen, rejected. Both get the pair's loss, each with half of the pair's weight."""
    log_ratio = pack.per_sample(lp - pack.lp_ref)  # (S,)
    chosen = log_ratio[0::2].repeat_interleave(2)  # (S,)
    rejected = log_ratio[1::2].repeat_interleave(2)  # (S,)
    margin = chosen - rejected  # (S,)
    if config.loss_type == "sigmoid":
        loss = -F.logsigmoid(config.beta * margin)
    else:
        loss = (margin - 1 / (2 * config.beta)) ** 2
    return loss, {
        "rewards/chosen": config.beta * chosen,
        "rewards/rejected": config.beta * rejected,
        "rewards/margins": config.beta * margin,
        "rewards/accuracies": margin > 0,
        "objective/kl": log_ratio,
        "kl": estimate_kl(lp, pack.lp_ref),
    }


def assign_advantages(groups: list[Group], compute_advantages: AdvantageFunction, config: Config) -> None:
    if not groups:
        return
    rewards = np.full((len(groups), max(len(group.samples) for group in groups)), math.nan)  # (G, n)
    for row, group in zip(rewards, groups, strict=True):
        row[: len(group.samples)] = [sample.reward for sample in group.samples]  # None becomes NaN
    advantages = check_advantages(compute_advantages(torch.from_numpy(rewards), config), rewards.shape)
    for group, group_values in zip(groups, advantages, strict=True):
        for sample, advantage in zip(group.samples, group_values, strict=False):
            sample.advantage = advantage


def assign_loss_weights(groups: list[Group], config: Config) -> None:
    """Set `Sample.weight` to the normalizer of `loss_type`, computed over the global batch."""
    samples = list_samples(groups)
    token_counts = [count_loss_tokens(sample, config) for sample in samples]
    total_tokens = sum(token_counts)
    scale = get_mini_batch_count(config)  # each optimizer step sees 1 / scale of the batch
    for sample, token_count in zip(samples, token_counts, strict=True):
        if token_count == 0:
            sample.weight = 0.0
        elif config.loss_type == "dapo":
            sample.weight = scale / total_tokens
        elif config.loss_type == "dr_grpo":
            sample.weight = scale / (len(samples) * config.max_completion_length)
        elif config.loss_type == "grpo":
            sample.weight = scale / (len(samples) * token_count)
        else:
            raise RunError(f"assign_loss_weights has no normalizer for loss_type {config.loss_type}.")


def select_samples_with_gradient(groups: list[Group], loss: LossFunction, config: Config) -> list[Group]:
    skip_zero_advantage = getattr(loss, "needs_advantage", False) and not (config.beta or config.entropy_coef)
    selected = []
    for group in groups:
        samples = [sample for sample in group.samples if sample.weight]
        if skip_zero_advantage:
            samples = [sample for sample in samples if sample.advantage]
        if samples:
            selected.append(replace(group, samples=samples))
    return selected


def select_preference_pairs(groups: list[Group]) -> list[Group]:
    """Return [highest reward, lowest reward] for each group. Tied groups are skipped but count in the mean."""
    pairs = []
    for group in groups:
        if has_constant_reward(group):
            continue
        rewards = np.array([sample.reward for sample in group.samples], dtype=float)
        chosen = group.samples[np.nanargmax(rewards)]
        rejected = group.samples[np.nanargmin(rewards)]
        chosen.advantage = 1.0
        rejected.advantage = -1.0
        chosen.weight = rejected.weight = 0.5 / len(groups)
        pairs.append(replace(group, samples=[chosen, rejected]))
    return pairs


def count_loss_tokens(sample: Sample, config: Config) -> int:
    if config.mask_truncated_completions and sample.finish == "length":
        return 0
    return count_generated_tokens(sample)


def estimate_kl(lp: Tensor, lp_ref: Tensor) -> Tensor:
    """Per-token k3 estimator of KL(policy || reference)."""
    log_ratio = lp_ref - lp
    return log_ratio.exp() - log_ratio - 1


def are_rewards_equal[T: (float, Tensor)](first: T, second: T) -> Any:
    """Compare within one fp32 ulp. Dividing by the std would otherwise amplify rounding error."""
    return abs(first - second) <= 1e-12 + 2**-23 * abs(second)


def has_constant_reward(group: Group) -> bool:
    rewards = [sample.reward for sample in group.samples if sample.reward is not None]
    return not rewards or are_rewards_equal(min(rewards), max(rewards))


def compute_nan_std(values: Tensor) -> Tensor:
    """Sample standard deviation (n - 1) over the last dimension, ignoring NaN."""
    squared_error = (values - values.nanmean(-1, keepdim=True)).square().nansum(-1, keepdim=True)
    degrees_of_freedom = (values.isfinite().sum(-1, keepdim=True) - 1).clamp(min=1)
    return (squared_error / degrees_of_freedom).sqrt()


# 5. Rollouts ##########################################################################################################


def sample_and_score(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
    """The default rollout."""
    if run.config.overlap_rewards:
        groups = run.rewards.score_while_generating(open_stream(run), prompts, sampling, run.step, run.total_steps)
    else:
        max_staleness = 0 if run.evaluating else run.config.max_staleness
        groups = score(run, generate(run, prompts, sampling, max_staleness))
    return groups


def generate(run: Run, prompts: list[Prompt], sampling: Sampling, max_staleness: int = 0) -> list[Group]:
    """Return one unscored group of `sampling.n` samples per prompt."""
    with run.watchdog.track_phase("generation"):
        results = run.generator.sample(prompts, sampling, run.watchdog.report_progress)
    if [len(samples) for samples in results or ()] != [sampling.n] * len(prompts):
        raise RunError(f"generator.sample must return {sampling.n} samples for each of {len(prompts)} prompts.")
    groups = []
    for index, (prompt, samples) in enumerate(zip(prompts, results, strict=True)):
        staleness = max(run.weight_sync.accept_sample(sample, sampling, max_staleness) for sample in samples)
        groups.append(Group(prompt, samples, index % run.generator.replica_count, staleness))
    return groups


def open_stream(run: Run) -> SampleStream:
    """For a rollout that submits prompts at any time and handles each sample as it finishes."""
    return SampleStream(run.generator, run.weight_sync, run.watchdog)


def score(run: Run, groups: list[Group]) -> list[Group]:
    """Call the reward functions, and set `scores` and `reward` on every sample."""
    run.rewards.assign_rewards(groups, run.step, run.total_steps)
    return groups


def collect_rollouts(run: Run, prompts: list[Prompt], sampling: Sampling, rollout: RolloutFunction) -> list[Group]:
    """Run `rollout` on each engine's shard of `prompts`, and return all groups on every rank."""
    ranks_per_engine = get_ranks_per_engine(run.config)
    local_prompts = prompts[get_rank() // ranks_per_engine :: get_world_size() // ranks_per_engine]
    dataset = run.eval_prompts if run.evaluating else run.train_prompts

    def run_rollout() -> list[Group]:
        groups = run.generator.run_on_leader(partial(rollout, run, local_prompts, sampling)) if local_prompts else []
        return [prepare_group_for_gather(group, dataset) for group in check_rollout_result(groups)]

    is_interruptible = run.config.vllm_tensor_parallel_size == 1  # collectives cannot be interrupted
    with merge_changes_across_ranks(run.state, run.watchdog.process_group):
        shards = run.watchdog.run_on_all_ranks(run_rollout, is_interruptible)
    return merge_gathered_groups(shards, dataset)


def prefetch_rollouts(run: Run) -> None:
    """With `max_staleness`, start generation for this step and for that many later steps."""

    def start_generation(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        with run.watchdog.track_phase("generation"):
            run.generator.start(prompts, sampling, run.watchdog.report_progress)
        return []

    if run.config.max_staleness:
        for offset in range(min(run.config.max_staleness + 1, run.total_steps - run.step)):
            position = run.position + offset * run.prompts_per_step
            prompts = get_prompt_batch(run.train_prompts, position, run.prompts_per_step, run.config)
            collect_rollouts(run, prompts, run.sampling, start_generation)


def generate_probe_groups(run: Run, prompts: list[Prompt]) -> list[Group]:
    """Generate two short samples per engine for the log-prob check, which cannot use stale or constrained ones."""
    if not (run.config.max_staleness or run.sampling.regex):
        return []
    engine_count = get_world_size() // get_ranks_per_engine(run.config) * run.generator.replica_count
    # The seed label is part of checkpoint format 1.
    prompts = [replace(prompt, seed=derive_seed(prompt.seed, "witness")) for prompt in prompts[:engine_count]]
    sampling = replace(run.sampling, regex=None, n=2, max_tokens=min(32, run.sampling.max_tokens))
    return collect_rollouts(run, prompts, sampling, generate)


def evaluate_if_due(run: Run) -> None:
    """Score the evaluation prompts, with the same seeds every time."""
    config = run.config
    is_evaluated = run.evaluations and run.evaluations[-1]["step"] == run.step
    if is_evaluated or not is_due(run, config.eval_strategy, config.eval_steps or config.logging_steps):
        return
    prompts = [replace(prompt, seed=derive_seed(config.seed, "eval", prompt.index)) for prompt in run.eval_prompts]
    temperature = config.temperature if config.eval_temperature is None else config.eval_temperature
    sampling = replace(run.sampling, n=config.num_generations_eval, temperature=temperature)
    groups = []
    run.evaluating = True
    with run.watchdog.track_phase("evaluation"):
        run.weight_sync.sync_if_outdated(run.step)
        for batch in itertools.batched(prompts, get_eval_batch_size(config) * get_world_size()):
            groups += collect_rollouts(run, list(batch), sampling, run.rollout)
    run.evaluating = False
    run.checkpointer.mark_step_complete(run.step, run.position, run.state)
    run.logger.log_evaluation(run.step, groups, compute_rollout_metrics(groups) | run.rewards.pop_metrics())


def is_due(run: Run, strategy: Schedule, interval: int | None) -> bool:
    if strategy == "no":
        return False
    if run.step >= run.total_steps:
        return True
    if strategy == "epoch":
        return run.position % len(run.train_prompts) < run.prompts_per_step
    return interval is not None and run.step % interval == 0


# Part II: the runtime. Nothing below receives a `Run`; `create_run` builds it.

type Processor = transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
type Tokenizer = transformers.PreTrainedTokenizerBase
type Model = transformers.PreTrainedModel
type ModelConfig = transformers.PreTrainedConfig
type Text = str | list[Row]  # plain text, or chat messages
type RewardFunction = Callable[..., Any]
type RewardColumns = dict[str, str | None]  # a function that requires each column, or None if it is optional
type Checksums = dict[str, int]
type ProcessGroup = dist.ProcessGroup | None

GIB = 2**30

# 6. Rewards and hook contracts ########################################################################################

REWARD_ARGUMENTS = {
    *("prompts", "completions", "completion_ids", "finish_reasons", "group_ids"),
    *("trainer_state", "log_metric", "log_extra"),
}
BUILT_IN_METRICS = re.compile(
    r"step|step_time|reward|reward_std|frac_reward_zero_std|loss|grad_norm|learning_rate|entropy|staleness|sync_bytes"
    r"|trained_tokens|completions/(mean_length|clipped_ratio)|time/(sync|generation|rewards|update)|sampling/sampling_.*"
)
LOSS_METRICS = re.compile(r"(objective/)?kl|clip_ratio/region_mean|rewards/(chosen|rejected|margins|accuracies)")


class RewardRunner:
    """Owns the reward functions, the event loop for async ones, and the values passed to `log_metric`."""

    def __init__(
        self,
        functions: dict[str, RewardFunction],
        config: Config,
        tokenizer: Tokenizer,
        eos_ids: list[int],
        watchdog: Watchdog,
        is_required: bool,
    ) -> None:
        self.functions = functions
        self.is_required = is_required  # False if the loss uses no rewards
        self.weights = config.reward_weights or [1.0] * len(functions)
        self.truncation_penalty = config.missing_eos_penalty or 0.0
        self.tokenizer = tokenizer
        self.hidden_ids = {tokenizer.bos_token_id, tokenizer.pad_token_id, *eos_ids}
        self.watchdog = watchdog
        self.logged_values: dict[str, list[float]] = defaultdict(list)
        self.executors = {name: ThreadPoolExecutor(1) for name in functions}  # used only with overlap_rewards
        self.event_loop = asyncio.new_event_loop()
        threading.Thread(target=self.run_event_loop, daemon=True).start()

    def run_event_loop(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # raised by a task, whose future also receives it
                return self.event_loop.run_forever()

    def decode_completion(self, prompt: Prompt, sample: Sample) -> Text:
        if sample.completion is not None:
            return sample.completion
        text = self.tokenizer.decode([token for token in sample.ids if token not in self.hidden_ids])
        return [{"role": "assistant", "content": text}] if isinstance(prompt.row.get("prompt"), list) else text

    def assign_rewards(self, groups: list[Group], step: int, total_steps: int) -> None:
        rows = []
        for group_id, group in enumerate(groups):
            rows += [self.create_argument_row(group_id, group.prompt, sample) for sample in group.samples]
        calls = []
        for name in self.functions if rows else ():  # all async functions start before the first is awaited
            with self.wrap_reward_errors(name):
                calls.append((name, self.call_function(name, rows, step, total_steps), list_samples(groups)))
        self.finish_calls(calls, groups)

    def score_while_generating(
        self, stream: SampleStream, prompts: list[Prompt], sampling: Sampling, step: int, total_steps: int
    ) -> list[Group]:
        """Each function has one thread, and receives the samples that finished since its previous call began."""
        samples: dict[tuple[int, int], Sample] = {}  # by group and index, in order of completion
        rows = []
        calls: list[tuple[str, object, list[Sample]]] = []
        last_calls: dict[str, tuple[Future | None, int]] = dict.fromkeys(self.functions, (None, 0))
        for group_id, prompt in enumerate(prompts):
            stream.submit(group_id, prompt, sampling)
        while stream.pending:
            for group_id, index, sample in stream.poll():
                samples[group_id, index] = sample
                rows.append(self.create_argument_row(group_id, prompts[group_id], sample))
            for name, (future, start) in last_calls.items():
                if start < len(rows) and (future is None or future.done() or not stream.pending):
                    future = self.executors[name].submit(self.call_function, name, rows[start:], step, total_steps)
                    calls.append((name, future, list(samples.values())[start:]))
                    last_calls[name] = (future, len(rows))
        groups = []
        for group_id, prompt in enumerate(prompts):
            group_samples = [samples[group_id, index] for index in range(sampling.n)]
            groups.append(Group(prompt, group_samples, group_id % stream.generator.replica_count))
        self.finish_calls(calls, groups)
        return groups

    def finish_calls(self, calls: list[tuple[str, object, list[Sample]]], groups: list[Group]) -> None:
        for name, result, samples in calls:
            with self.wrap_reward_errors(name):
                while isinstance(result, Future):
                    result = result.result()
            for sample, value in zip(samples, validate_scores(name, result, len(samples)), strict=True):
                sample.scores[name] = value
        for group in groups if calls else ():
            self.combine_scores(group)

    def check_rewards_exist(self, groups: list[Group]) -> None:
        is_unscored = groups and all(sample.reward is None and not sample.scores for sample in list_samples(groups))
        if self.is_required and is_unscored:
            raise RunError(
                "There is no reward: the rollout function neither called rlkit.score with reward_funcs nor set"
                " Sample.reward. If the loss uses none, set `needs_reward = False` on the loss function."
            )

    def create_argument_row(self, group_id: int, prompt: Prompt, sample: Sample) -> Row:
        row = {
            **prompt.row,
            **sample.extras,
            "completions": self.decode_completion(prompt, sample),
            "completion_ids": sample.ids,
            "finish_reasons": sample.finish,
            "group_ids": group_id,
        }
        row["prompts"] = row.pop("prompt", None)
        return row

    def call_function(self, name: str, rows: list[Row], step: int, total_steps: int) -> object:
        """Return the function's result, or a future of it. The function receives copies of mutable values."""
        parameters = inspect.signature(self.functions[name]).parameters
        shared_arguments = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=total_steps),
            "log_metric": self.log_metric,
            "log_extra": lambda name, values: None,
        }
        keys = set(shared_arguments).union(*rows)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            keys &= parameters.keys()
        arguments = {key: shared_arguments.get(key) or copy_column([row.get(key) for row in rows]) for key in keys}
        result = self.functions[name](**arguments)
        return asyncio.run_coroutine_threadsafe(result, self.event_loop) if inspect.iscoroutine(result) else result

    def combine_scores(self, group: Group) -> None:
        """Sum the weighted scores. A missing score counts as that function's group mean, so it adds no advantage."""
        means = {name: compute_mean(sample.scores[name] for sample in group.samples) for name in self.functions}
        for sample in group.samples:
            terms = []
            for name, weight in zip(self.functions, self.weights, strict=True):
                value = means[name] if sample.scores[name] is None else sample.scores[name]
                terms.append(weight * (value or 0.0))
            if sample.finish == "length":
                terms.append(-self.truncation_penalty)
            is_scored = any(sample.scores[name] is not None for name in self.functions)
            sample.reward = math.fsum(terms) if is_scored else None

    @contextmanager
    def wrap_reward_errors(self, name: str) -> Iterator[None]:
        try:
            with self.watchdog.track_phase("rewards", f"reward function {name}"):
                yield
        except (RunInterrupted, KeyboardInterrupt):
            raise
        except BaseException as error:  # including SystemExit, which would end the run with status 0
            raise RunError(f"The reward function {name} raised {error!r}") from error

    def log_metric(self, name: str, value: float | None) -> None:
        score_metrics = [
            f"rewards/{key}/{suffix}" for key in self.functions for suffix in ("mean", "unscored_fraction")
        ]
        if BUILT_IN_METRICS.fullmatch(name) or LOSS_METRICS.fullmatch(name) or name in score_metrics:
            raise RunError(f"log_metric cannot overwrite the built-in metric '{name}'. Choose another name.")
        self.logged_values[name].append(math.nan if value is None else float(value))

    def pop_metrics(self) -> Metrics:
        merged: dict[str, list[float]] = defaultdict(list)
        for logged_values in all_gather_objects(dict(self.logged_values), self.watchdog.process_group):
            for name, values in logged_values.items():
                merged[name] += values
        self.logged_values.clear()
        return {name: compute_mean(x for x in values if math.isfinite(x)) for name, values in merged.items()}

    def close(self) -> None:
        self.event_loop.call_soon_threadsafe(self.event_loop.stop)
        for executor in self.executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
        self.functions = {}


def copy_column(values: list) -> list:
    """Copy each distinct object once, since a group's samples share their row's values."""
    copies = {key: copy_data(value) for key, value in {id(value): value for value in values}.items()}
    return [copies[id(value)] for value in values]


def copy_data(value: Any) -> Any:
    """Deep-copy containers, arrays and images. Other objects, which may not be copyable, are shared."""
    if type(value) is dict:
        return {key: copy_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([item if type(item) is int else copy_data(item) for item in value])
    if isinstance(value, (dict, list, set, bytearray, np.ndarray, Tensor, Image.Image)):
        return copy.deepcopy(value)
    return value


def load_reward_functions(config: Config, functions: object) -> dict[str, RewardFunction]:
    named_functions: dict[str, RewardFunction] = {}
    listed = functions if isinstance(functions, (list, tuple)) else [functions] if functions else []
    for reference in [*config.reward_funcs, *listed]:
        function = import_function(reference) if isinstance(reference, str) else reference
        add_reward_function(named_functions, get_function_name(function), function)
    count = len(named_functions) + bool(config.reward_model_name_or_path)
    if config.reward_weights is not None and len(config.reward_weights) != count:
        raise RunError(f"reward_weights has {len(config.reward_weights)} values for {count} rewards.")
    return named_functions


def add_reward_function(functions: dict[str, RewardFunction], name: str, function: RewardFunction) -> None:
    while name in functions:
        name = f"{name}_{len(functions) + 1}"
    functions[name] = function


def get_function_name(function: object) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def list_reward_columns(functions: dict[str, RewardFunction]) -> RewardColumns:
    columns: RewardColumns = {}
    for name, function in functions.items():
        for key, parameter in inspect.signature(function).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            is_unset = parameter.default is parameter.empty or parameter.default is None
            if is_unset and (key == "prompt" or parameter.kind is parameter.POSITIONAL_ONLY):
                raise RunError(
                    f"The reward function {name} has a parameter '{key}' that is never passed. It receives dataset"
                    f" columns and these keyword arguments: {', '.join(sorted(REWARD_ARGUMENTS))}."
                )
            if key not in REWARD_ARGUMENTS:
                columns[key] = f"reward {name}" if parameter.default is parameter.empty else columns.get(key)
    return columns


def validate_scores(function_name: str, values: Any, expected_count: int) -> list[float | None]:
    prefix = f"The reward function {function_name} returned"
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, (list, tuple)) or len(values) != expected_count:
        raise RunError(f"{prefix} {values!r:.60}, not a list of {expected_count} scores.")
    scores = [value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value for value in values]
    for value in scores:
        if value is not None and (not isinstance(value, (int, float)) or math.isinf(value)):
            raise RunError(f"{prefix} {value!r:.60}. A score is a finite number or None.")
    return [None if value is None or math.isnan(value) else float(value) for value in scores]


def load_reward_model(config: Config, device: torch.device, dtype: torch.dtype, progress: Progress) -> RewardFunction:
    """Wrap a sequence classifier. The score is its single logit, or with two labels the log-odds of the second."""
    name = str(config.reward_model_name_or_path)
    options = {"trust_remote_code": config.trust_remote_code}
    tokenizer = load_pretrained(
        transformers.AutoTokenizer, name, truncation_side="left", padding_side="right", **options
    )
    model = load_weights(transformers.AutoModelForSequenceClassification, name, "reward model", dtype=dtype, **options)
    if model.config.num_labels > 2:
        raise RunError(f"{name} is not a reward model: it has {model.config.num_labels} labels, expected 1 or 2.")
    model.to(device).eval()
    max_length = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**31))
    can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
    batch_tokens = min(config.micro_batch_tokens or 8192, 8192)

    def encode_text(text: Text) -> list[int]:
        uses_template = not isinstance(text, str) and bool(tokenizer.chat_template)
        if not isinstance(text, str):
            chat = [{"role": message["role"], "content": get_message_text(message)} for message in text]
            joined = "\n".join(message["content"] for message in chat)
            text = tokenizer.apply_chat_template(chat, tokenize=False) if uses_template else joined
        return tokenizer.encode(text, add_special_tokens=not uses_template, truncation=True, max_length=max_length)

    @torch.no_grad()
    def score_texts(prompts: list, completions: list, log_metric: Callable[[str, float], None]) -> list[float]:
        sequences = [encode_text(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        for ids in sequences:
            log_metric("rewards/reward_model/truncated", len(ids) == max_length)
        scores = [0.0] * len(sequences)
        for indices in batch_by_length([len(ids) for ids in sequences], batch_tokens if can_pad else 1):
            batch = {"input_ids": [sequences[index] for index in indices]}
            inputs = tokenizer.pad(batch, padding=can_pad, return_tensors="pt").to(device)
            for index, logits in zip(indices, model(**inputs).logits.tolist(), strict=True):
                scores[index] = logits[0] if len(logits) == 1 else logits[1] - logits[0]
            progress()
        return scores

    return score_texts


def check_rollout_result(groups: object) -> list[Group]:
    """Validate what a rollout function returned, and drop groups without samples."""
    if not isinstance(groups, (list, tuple)) or not all(isinstance(group, Group) for group in groups):
        raise RunError(f"The rollout function returned {groups!r:.60}, expected a list of Group.")
    for sample in list_samples(groups):
        lengths = [len(values) for values in (sample.ids, sample.logprobs, sample.mask) if values is not None]
        if not sample.ids or len(set(lengths)) > 1:
            raise RunError(
                f"The rollout function returned a sample whose ids, logprobs and mask have lengths {lengths}."
                " They must be equal and nonzero."
            )
        if sample.reward is not None:
            (sample.reward,) = validate_scores("in the rollout", [sample.reward], 1)
    return [group for group in groups if group.samples]


def check_advantages(advantages: object, expected_shape: tuple[int, ...]) -> list[list[float]]:
    if not isinstance(advantages, (Tensor, np.ndarray)) or advantages.shape != expected_shape:
        actual = getattr(advantages, "shape", type(advantages).__name__)
        raise RunError(f"The advantage function returned {actual}, expected one value per sample: {expected_shape}.")
    return advantages.tolist()


def check_loss_result(result: Any, pack: Pack) -> tuple[Tensor, dict[str, Tensor]]:
    if not isinstance(result, (tuple, list)) or len(result) != 2 or not isinstance(result[1], dict):
        raise RunError(f"The loss function returned {type(result).__name__}, expected (sample losses, metrics dict).")
    losses, metrics = result
    if not isinstance(losses, Tensor) or losses.shape != pack.weight.shape:
        raise RunError(
            f"The loss function returned {getattr(losses, 'shape', type(losses).__name__)}, expected one summed loss"
            f" per sample: shape {tuple(pack.weight.shape)}. pack.per_sample sums token losses."
        )
    if not losses.requires_grad:
        raise RunError("The loss function returned a tensor without a gradient. Compute it from its `lp` argument.")
    return losses, metrics


# 7. Packing and log-probs #############################################################################################

type PackLayout = Literal["shared_prefix", "padded"]

ATTENTION_BLOCK_SIZE = 128  # of FlexAttention's block mask
MAX_DENSE_MASK_TOKENS = 4096  # an uncompiled shared-prefix pack needs a (T, T) mask
COMPILE_TIMEOUT = 600  # seconds; torch.compile reports no progress
DELTA_NET_MODELS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
UNDECLARED_FLEX_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", *DELTA_NET_MODELS)  # their decoders support it


@dataclass
class PackedInputs:
    """Each group's prompt once, followed by its samples. A sample's last token is a target but not an input."""

    groups: list[Group]
    input_ids: Tensor  # (T,)
    position_ids: Tensor  # (T,), or (3, T) with M-RoPE
    attention_end: Tensor  # (T,) exclusive end of the queries that attend to each key
    sequence_index: Tensor  # (T,) index within prompt + completion, for sliding windows
    is_completion: Tensor  # (T,)
    image_inputs: dict[str, Tensor]
    logit_index: Tensor  # (N,) input position that predicts each loss token
    target_ids: Tensor  # (N,)
    engine_index: Tensor  # (N,) -1 for stale samples


class PolicyOutput(NamedTuple):
    lp: Tensor  # (N,) at the training temperature
    lp_for_sampler: Tensor  # (N,) detached, at the temperature of the generator's log-probs
    entropy: Tensor  # (N,) detached unless `Policy.needs_entropy`


def list_samples(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def split_into_mini_batches(groups: list[Group], count: int) -> list[list[Group]]:
    """Split the samples, in order, into `count` equal parts. A group may span two parts."""
    total = len(list_samples(groups))
    parts: list[list[Group]] = [[] for _ in range(count)]
    offset = 0
    for group in groups:
        for index, items in itertools.groupby(enumerate(group.samples, offset), lambda item: item[0] * count // total):
            parts[index].append(replace(group, samples=[sample for _, sample in items]))
        offset += len(group.samples)
    return parts


def count_generated_tokens(sample: Sample) -> int:
    return len(sample.ids) if sample.mask is None else sum(sample.mask)


def get_loss_mask(sample: Sample) -> np.ndarray:
    return np.ones(len(sample.ids), dtype=bool) if sample.mask is None else np.array(sample.mask, dtype=bool)


def count_tokens(groups: Iterable[Group]) -> int:
    """Count input tokens in the shared-prefix layout."""
    return sum(len(group.prompt.ids) + sum(len(sample.ids) - 1 for sample in group.samples) for group in groups)


def partition_by_size[T](items: list[T], sizes: list[int], bin_count: int, capacity: float = math.inf) -> list[list[T]]:
    """Assign items, largest first, to the least loaded bin. Add a bin when `capacity` would be exceeded."""
    heap: list[tuple[int, int, list[T]]] = [(0, index, []) for index in range(bin_count)]
    for size, item in sorted(zip(sizes, items, strict=True), key=lambda pair: -pair[0]):
        fits = heap[0][0] == 0 or heap[0][0] + size <= capacity
        load, index, contents = heapq.heappop(heap) if fits else (0, len(heap), [])
        contents.append(item)
        heapq.heappush(heap, (load + size, index, contents))
    return [contents for _, _, contents in sorted(heap, key=lambda entry: entry[1])]


def batch_by_length(lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices, longest first, that hold one item or at most `max_tokens` after padding."""
    remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while remaining:
        batch_size = max(1, max_tokens // lengths[remaining[0]])
        yield remaining[:batch_size]
        remaining = remaining[batch_size:]


def plan_packs(
    groups: list[Group], max_tokens: int, samples_per_unit: int, rank_count: int, layout: PackLayout = "shared_prefix"
) -> list[list[list[Group]]]:
    """Return each rank's packs, balanced by token count. A unit, such as a preference pair, is never split."""
    tokens_per_pack = min(max_tokens, math.ceil(count_tokens(groups) / rank_count))
    chunks: list[Group] = []  # each repeats its group's prompt
    for group in groups:
        chunk_tokens = math.inf
        for unit in itertools.batched(group.samples, samples_per_unit):
            unit_tokens = sum(len(sample.ids) - 1 for sample in unit)
            if layout == "padded" or chunk_tokens + unit_tokens > tokens_per_pack:
                chunks.append(replace(group, samples=[]))
                chunk_tokens = len(group.prompt.ids)
            chunks[-1].samples += unit
            chunk_tokens += unit_tokens
    if layout == "padded":
        sizes = [len(chunk.prompt.ids) + max(len(sample.ids) for sample in chunk.samples) for chunk in chunks]
        tokens_per_pack = min(max_tokens // samples_per_unit, math.ceil(sum(sizes) / rank_count))
        packs = [[chunks[index] for index in indices] for indices in batch_by_length(sizes, tokens_per_pack)]
    else:
        sizes = [count_tokens([chunk]) for chunk in chunks]
        packs_per_rank = math.ceil(sum(min(size, max_tokens) for size in sizes) / (max_tokens * rank_count))
        packs = list(filter(None, partition_by_size(chunks, sizes, rank_count * packs_per_rank, max_tokens)))
    return partition_by_size(packs, [count_tokens(pack) for pack in packs], rank_count)


def build_pack(
    groups: list[Group],
    device: torch.device,
    pad_to_blocks: bool = False,
    image_inputs: dict[str, Tensor] | None = None,
    image_positions: Iterable[np.ndarray] = (),
) -> Pack:
    """`image_positions` has the (3, length) M-RoPE positions of each prompt with images, if the model uses M-RoPE."""
    input_rows = []  # input_ids, three position axes, attention_end, sequence_index, is_completion
    loss_rows: list[np.ndarray] = []  # logit_index, target_ids, owner, engine_index, has_lp_sampler
    offset = 0
    image_positions = iter(image_positions)
    for group in groups:
        prompt_length = len(group.prompt.ids)
        indices = np.arange(prompt_length)
        positions = np.tile(indices, (3, 1))
        if group.prompt.images:
            positions = next(image_positions, positions)
        input_rows.append(stack_rows(group.prompt.ids, *positions, offset + count_tokens([group]), indices, False))
        offset += prompt_length
        last_prompt_index = offset - 1
        engine_index = -1 if group.staleness else group.engine_index
        for sample in group.samples:
            indices = np.arange(len(sample.ids) - 1)
            sample_positions = np.tile(positions.max() + 1 + indices, (3, 1))
            end = offset + len(indices)
            input_rows.append(stack_rows(sample.ids[:-1], *sample_positions, end, prompt_length + indices, True))
            logit_index = np.append(last_prompt_index, offset + indices)
            rows = stack_rows(logit_index, sample.ids, len(loss_rows), engine_index, sample.logprobs is not None)
            loss_rows.append(rows[:, get_loss_mask(sample)])
            offset = end
    if pad_to_blocks:  # at least two blocks, because torch.compile specializes on size 1
        padding = np.arange(offset, max(2, math.ceil(offset / ATTENTION_BLOCK_SIZE)) * ATTENTION_BLOCK_SIZE)
        input_rows.append(stack_rows(0, 0, 0, 0, padding + 1, 0, True))

    to_tensor = partial(torch.tensor, device=device)
    input_table = np.concatenate(input_rows, 1)
    input_ids, *axes, attention_end, sequence_index, is_completion = to_tensor(input_table)
    logit_index, target_ids, owner, engine_indices, has_lp_sampler = to_tensor(np.concatenate(loss_rows, 1))
    position_ids = axes[0] if (input_table[1] == input_table[1:4]).all() else torch.stack(axes)
    mask_inputs = (attention_end.int(), sequence_index.int(), is_completion.bool())
    loss_inputs = (logit_index, target_ids, engine_indices)
    inputs = PackedInputs(groups, input_ids, position_ids, *mask_inputs, image_inputs or {}, *loss_inputs)
    samples = list_samples(groups)
    advantage, weight = to_tensor([(float(sample.advantage), float(sample.weight)) for sample in samples]).T
    logprobs = [np.array(sample.logprobs or [0] * len(sample.ids))[get_loss_mask(sample)] for sample in samples]
    lp_sampler = to_tensor(np.concatenate(logprobs, dtype=np.float32))
    return Pack(inputs, owner, advantage, weight, lp_sampler, has_lp_sampler.bool())


def stack_rows(*rows: np.typing.ArrayLike) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*rows)).astype(np.int64)


def create_mask_function(inputs: PackedInputs, window_size: int | None) -> Callable[..., Tensor]:
    """A token attends to its group's prompt and, causally, to its own sample."""
    attention_end = inputs.attention_end
    sequence_index = inputs.sequence_index

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = (key <= query) & (query < attention_end[key])
        return visible & (sequence_index[query] - sequence_index[key] < window_size) if window_size else visible

    return is_visible


def build_dense_mask(inputs: PackedInputs, window_size: int | None, dtype: torch.dtype) -> Tensor:
    index = torch.arange(len(inputs.input_ids), device=inputs.input_ids.device)
    visible = create_mask_function(inputs, window_size)(0, 0, index[:, None], index[None])  # (T, T)
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[None, None]


def build_block_mask(inputs: PackedInputs, window_size: int | None) -> BlockMask:
    """Classify blocks from their bounds. `create_block_mask` would evaluate all T * T pairs."""
    size = ATTENTION_BLOCK_SIZE
    key_start = torch.arange(0, len(inputs.input_ids), size, device=inputs.input_ids.device)
    query_start = key_start[:, None]
    min_end, max_end = inputs.attention_end.view(-1, size).aminmax(dim=1)
    min_index, max_index = inputs.sequence_index.view(-1, size).aminmax(dim=1)
    window = window_size or math.inf
    is_nonempty = (key_start <= query_start) & (query_start < max_end) & (min_index[:, None] - max_index < window)
    is_full = (key_start < query_start) & (query_start + size <= min_end) & (max_index[:, None] - min_index < window)
    tables: list = []
    for blocks in (is_nonempty & ~is_full, is_full):
        blocks = blocks[None, None].int()
        tables += [blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()]
    mask_function = create_mask_function(inputs, window_size)
    return BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=size, mask_mod=mask_function)  # type: ignore[misc]


def select_attention_tiles(shared_memory_bytes: int, head_dim: int, dtype: torch.dtype) -> dict[str, int] | None:
    """Return FlexAttention kernel options that fit one thread block's shared memory, or None if no tile size does."""
    row_bytes = head_dim * dtype.itemsize
    # The backward kernel holds about 4.5 tiles at once, and the unpipelined forward kernel 3.
    tile_size = next((size for size in (64, 32, 16) if 4.5 * size * row_bytes <= shared_memory_bytes), None)
    if tile_size is None:
        return None
    options: dict[str, int] = {}
    if tile_size < 64 and dtype != torch.float32:  # fp32 already defaults to 16
        options |= {f"bwd_BLOCK_{axis}": tile_size for axis in ("M1", "N1", "M2", "N2")}
    if tile_size < 64 and (shared_memory_bytes <= 2**16 or row_bytes > 512):
        forward_size = 32 if 3 * 32 * row_bytes <= shared_memory_bytes else 16
        options |= {"fwd_BLOCK_M": forward_size, "fwd_BLOCK_N": forward_size, "fwd_num_stages": 1}
    return options


def get_shared_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def run_flex_attention(tiles: dict[str, int], module: nn.Module, *tensors: Tensor, **options: Any) -> tuple:
    from transformers.integrations.flex_attention import flex_attention_forward

    options["kernel_options"] = {"IS_DIVISIBLE": True, **tiles}  # packs are padded to complete blocks
    return flex_attention_forward(module, *tensors, **options)


def run_window_attention(_: nn.Module, *qkv: Tensor, cu_seq_lens_q: Tensor, max_length_q: int, **options: Any) -> tuple:
    """Attend within all of Qwen2.5-VL's image windows in one kernel. transformers launches one per window."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in qkv)  # (patches, heads, head_dim)
    windows = (cu_seq_lens_q, cu_seq_lens_q, int(max_length_q), int(max_length_q))
    flash_attention = torch.ops.aten._flash_attention_forward  # `varlen_attn` may use cuDNN, which replans per shape
    output, *_ = flash_attention(query, key, value, *windows, 0.0, False, False, scale=options["scaling"])
    return output[None], None


class RecurrentLayout(NamedTuple):
    """A pack's sequences, for gated delta net layers. It is passed in place of their attention mask."""

    predecessor_index: Tensor  # (T,) the previous token in prompt + completion, or -1
    prompt_index: Tensor  # the tokens of all prompts
    prompt_offsets: Tensor  # (G + 1,) into `prompt_index`
    completion_index: Tensor
    completion_offsets: Tensor
    parent_index: Tensor  # the group of each completion that has input tokens


def build_recurrent_layout(inputs: PackedInputs) -> RecurrentLayout:
    predecessors = np.arange(len(inputs.input_ids)) - 1
    prompts = []
    completions = []
    parents = []
    offset = 0
    for group_index, group in enumerate(inputs.groups):
        prompts.append(range(offset, offset + len(group.prompt.ids)))
        predecessors[offset] = -1
        offset = prompts[-1].stop
        for sample in (sample for sample in group.samples if len(sample.ids) > 1):
            completions.append(range(offset, offset + len(sample.ids) - 1))
            parents.append(group_index)
            predecessors[offset] = prompts[-1][-1]
            offset = completions[-1].stop
    arrays: list = [predecessors]
    for ranges in (prompts, completions):
        arrays += [list(itertools.chain(*ranges)), np.cumsum([0, *map(len, ranges)])]
    return RecurrentLayout(*(inputs.input_ids.new_tensor(array) for array in (*arrays, parents)))


def run_delta_net(
    module: Any, forward: Callable, hidden_states: Tensor, attention_mask: Any = None, **options: object
) -> Tensor:
    """A gated delta net layer on a shared-prefix pack. Other inputs go to the layer's own `forward`."""
    if not isinstance(attention_mask, RecurrentLayout):
        return forward(hidden_states, attention_mask=attention_mask, **options)
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next
        projections = (module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states))
        *parts, gate, beta, decay = module.fix_query_key_value_ordering(*projections)
        mixed = torch.cat([part.flatten(2) for part in parts], -1)
    else:
        layers = (module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
        mixed, gate, beta, decay = (layer(hidden_states) for layer in layers)

    # The causal convolution follows predecessors. Index -1 selects an appended row of zeros.
    rows = F.pad(mixed[0].float(), (0, 0, 0, 1))  # (T + 1, channels)
    index = predecessors = F.pad(attention_mask.predecessor_index, (0, 1), value=-1)
    current_tap, *earlier_taps = module.conv1d.weight[:, 0].flip(1).unbind(1)
    convolved = rows * current_tap
    for tap in earlier_taps:
        convolved = convolved + rows[index] * tap
        index = predecessors[index]
    query, key, value = F.silu(convolved[None, :-1]).split([module.key_dim, module.key_dim, module.value_dim], -1)

    def normalize_heads(values: Tensor) -> Tensor:
        values = values.unflatten(-1, (module.num_k_heads, -1))
        values = values * (values.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return values.repeat_interleave(module.num_v_heads // module.num_k_heads, 2).to(mixed.dtype)

    value = value.unflatten(-1, (module.num_v_heads, -1)).to(mixed.dtype)
    log_decay = -module.A_log.float().exp() * F.softplus(decay.float() + module.dt_bias)
    tensors = (normalize_heads(query), normalize_heads(key), value, log_decay, beta.sigmoid())
    output = run_delta_rule_on_pack(module, tensors, attention_mask)
    output = module.norm(output.reshape(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
    return module.out_proj(output.view(1, -1, module.value_dim))


@torch.compiler.disable
def run_delta_rule_on_pack(module: nn.Module, tensors: tuple[Tensor, ...], layout: RecurrentLayout) -> Tensor:
    """Run the prompts, then each completion from its prompt's final state."""

    def run_sequences(index: Tensor, offsets: Tensor, states: Tensor | None) -> tuple[Tensor, Tensor]:
        selected = [tensor.index_select(1, index) for tensor in tensors]
        if has_fla(tensors[0].device, tensors[0].dtype):
            kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
            return kernel(*selected, initial_state=states, output_final_state=True, cu_seqlens=offsets)
        fallback = get_reference_delta_rule(sys.modules[type(module).__module__])  # ignores offsets
        results = []
        for segment, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
            state = None if states is None else states[segment, None]
            results.append(fallback(*(x[:, start:end] for x in selected), initial_state=state, output_final_state=True))
        return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])

    prompt_output, states = run_sequences(layout.prompt_index, layout.prompt_offsets, None)
    output = torch.zeros_like(tensors[2]).index_copy_(1, layout.prompt_index, prompt_output)
    if len(layout.parent_index):
        initial_states = states[layout.parent_index]
        completion_output, _ = run_sequences(layout.completion_index, layout.completion_offsets, initial_states)
        output.index_copy_(1, layout.completion_index, completion_output)
    return output


def get_reference_delta_rule(modeling: Any) -> Callable:
    """Return the PyTorch implementation inside transformers' wrappers, which would dispatch to fla."""
    function = modeling.torch_chunk_gated_delta_rule
    if isinstance(function, nn.Module):  # if the kernels package is installed
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


@lru_cache
def has_fla(device: torch.device, dtype: torch.dtype) -> bool:
    return supports_flash_attention(device, dtype) and importlib.util.find_spec("fla") is not None


def compute_token_logprobs(
    logits: Tensor, target_ids: Tensor, temperatures: tuple[float, float], needs_entropy: bool
) -> Tensor:
    """Map (N, V) logits to the (3, N) fields of `PolicyOutput`."""
    temperature, sampler_temperature = temperatures
    scaled = logits.float() / temperature  # (N, V)
    log_partition = scaled.logsumexp(1)  # (N,)
    # A comparison compiles to one backward pass over the logits. `gather` needs three.
    is_target = torch.arange(logits.shape[1], device=logits.device) == target_ids[:, None]
    lp = torch.where(is_target, scaled, 0).sum(1) - log_partition
    with torch.set_grad_enabled(needs_entropy and torch.is_grad_enabled()):
        entropy = log_partition - ((scaled - log_partition[:, None]).exp() * scaled).sum(1)
    with torch.no_grad():
        lp_for_sampler = lp.detach()
        if sampler_temperature != temperature:
            lp_for_sampler = (logits.float() / sampler_temperature).log_softmax(1).gather(1, target_ids[:, None])[:, 0]
    return torch.stack([lp, lp_for_sampler, entropy])


def apply_head(head: nn.Module, scale: float, softcap: float | None, hidden_states: Tensor) -> Tensor:
    logits = head(hidden_states) if scale == 1 else head(hidden_states) * scale
    return softcap * torch.tanh(logits.float() / softcap) if softcap else logits


def compute_head_logprobs(head: Callable[[Tensor], Tensor], hidden_states: Tensor, *arguments: Any) -> Tensor:
    return compute_token_logprobs(head(hidden_states), *arguments)


def get_prompt_positions(model: Model, inputs: Row) -> Tensor:
    """Return (length,) positions, or (3, length) with M-RoPE."""
    if not hasattr(model.base_model, "get_rope_index"):
        return torch.arange(inputs["input_ids"].shape[1])
    return model.base_model.get_rope_index(**inputs)[0][:, 0].cpu()


def move_inputs(inputs: Row, device: torch.device, dtype: torch.dtype) -> Row:
    tensors = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
    return {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in tensors.items()}


def is_per_token_input(key: str) -> bool:
    return key in ("input_ids", "attention_mask") or key.endswith("token_type_ids")


def copy_with_zero_weight(group: Group, sample_count: int, **changes: Any) -> Group:
    return replace(group, samples=[replace(sample, weight=0.0, **changes) for sample in group.samples[:sample_count]])


def is_checkable(group: Group) -> bool:
    return group.staleness == 0 and group.samples[0].logprobs is not None


def compile_dynamically(function: Callable) -> Callable:
    """Compile once for all lengths. mix_order_reduction would recompile when packs cross size thresholds."""
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})


def checkpoint_activations(function: Callable) -> Callable:
    return partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False)


def wrap_forward(module: nn.Module, wrapper: Callable[[Callable], Callable], cleanup: ExitStack) -> None:
    cleanup.enter_context(mock.patch.object(module, "forward", wrapper(module.forward)))


def override_attention(model_config: ModelConfig, name: str, function: Callable, cleanup: ExitStack) -> None:
    """`set_attn_implementation` is not used because it imports flash-attn for any name that contains "flash"."""
    transformers.AttentionInterface.register(name, function)
    cleanup.callback(setattr, model_config, "_attn_implementation", model_config._attn_implementation)
    model_config._attn_implementation = name


class Policy(nn.Module):
    """The model as a function from a pack to log-probs. Owns the layout, the pack size, compilation and sharding."""

    def __init__(
        self,
        model: Model,
        processor: Processor,
        config: Config,
        device: torch.device,
        progress: Progress,
        needs_entropy: bool = False,
    ) -> None:
        super().__init__()
        self.base: Model = model.get_base_model() if has_adapter(model) else model
        self.processor = processor
        self.device = device
        self.dtype = select_dtype(config.bf16, device)
        self.progress = progress
        self.temperatures = (config.temperature, create_sampling(config).logprob_temperature)
        self.needs_entropy = needs_entropy
        self.samples_per_unit = 2 if config.algorithm == "online_dpo" else 1
        self.text_config = self.base.config.get_text_config()
        self.pad_id = max(0, getattr(self.text_config, "pad_token_id", None) or 0)
        self.layout: PackLayout = "shared_prefix"
        self.max_pack_tokens = MAX_DENSE_MASK_TOKENS
        self.is_compiled = False
        self.is_sharded = False
        self.compile_timeout = COMPILE_TIMEOUT if device.type == "cuda" else 0
        self.vision_parameter_names: list[str] = []  # set if sharded
        # Dynamic RoPE scales with the longest sequence of a forward pass, so each sample needs its own.
        self.has_dynamic_rope = bool(re.search("dynamic|longrope", str(vars(self.text_config).get("rope_parameters"))))
        options = self.text_config.to_dict()
        scale = (options.get("logit_scale") or 1) / (options.get("logits_scaling") or 1)
        self.head = partial(
            apply_head, self.base.get_output_embeddings(), scale, options.get("final_logit_softcapping")
        )
        self.head_logprobs: Callable = compute_head_logprobs
        self.token_logprobs: Callable = compute_token_logprobs
        placeholder_keys = re.compile(r"(image|video|audio|vision_start)_token_(id|index)")
        self.placeholder_ids = [x for key, x in vars(self.base.config).items() if x and placeholder_keys.fullmatch(key)]
        self.eval()  # disables dropout

    def build_packs(self, groups: list[Group], probe_candidates: Sequence[Group] = ()) -> list[Pack]:
        """Return this rank's packs. An engine with no checkable sample in `groups` contributes zero-weight samples."""
        probes = {group.engine_index: group for group in reversed(probe_candidates) if is_checkable(group)}
        unchecked_engines = probes.keys() - {group.engine_index for group in groups if is_checkable(group)}
        for probe in (probes[engine_index] for engine_index in sorted(unchecked_engines)):
            sample_count = len(probe.samples) - len(probe.samples) % self.samples_per_unit
            groups = [*groups, copy_with_zero_weight(probe, sample_count)]
        max_tokens = 1 if self.has_dynamic_rope else self.max_pack_tokens
        plans = plan_packs(groups, max_tokens, self.samples_per_unit, get_world_size(), self.layout)
        local_plans = plans[get_rank()]
        if self.is_sharded and any(plans):  # each forward pass is a collective, so ranks need equal pack counts
            smallest_group = min(itertools.chain(*plans), key=count_tokens)[0]
            padding_group = copy_with_zero_weight(smallest_group, self.samples_per_unit, logprobs=None)
            local_plans = local_plans + [[padding_group]] * (max(map(len, plans)) - len(local_plans))
        return [self.build_pack(plan, self.device) for plan in local_plans]

    def build_pack(self, groups: list[Group], device: torch.device) -> Pack:
        for sample in list_samples(groups):
            if min(sample.ids) < 0 or max(sample.ids) >= self.text_config.vocab_size:
                raise RunError(
                    "A sample has a token id outside the vocabulary. Is the generator running another model?"
                )
        image_prompts = [group.prompt for group in groups if group.prompt.images]
        pad_to_blocks = self.is_compiled or device.type == "cuda"  # a frozen model may be compiled even if this is not
        if not image_prompts or self.layout == "padded":
            return build_pack(groups, device, pad_to_blocks)
        image_inputs = process_images(self.processor, image_prompts)
        positions = get_prompt_positions(self.base, image_inputs).expand(3, -1)
        prompt_positions = positions.split([len(prompt.ids) for prompt in image_prompts], dim=1)
        image_positions = [(values - values.min()).numpy() for values in prompt_positions]
        return build_pack(groups, device, pad_to_blocks, image_inputs, image_positions)

    def forward(self, pack: Pack) -> PolicyOutput:
        fits_mask = self.is_compiled or len(pack.inputs.input_ids) <= MAX_DENSE_MASK_TOKENS
        if self.layout == "shared_prefix" and fits_mask:
            scores = self.compute_shared_prefix_scores(pack.inputs)
        else:
            # Under FSDP, all ranks must make the same number of forward passes.
            max_length = int(pack.inputs.sequence_index.max()) + 1
            batch_size = len(pack.weight) if self.is_sharded else max(1, self.max_pack_tokens // max_length)
            scores = self.compute_padded_scores(pack.inputs.groups, 1 if self.has_dynamic_rope else batch_size)
        # FSDP requires the same set of gradients on every rank, including ranks whose pack has no image.
        scores = scores + sum(0 * self.base.get_parameter(name).flatten()[0] for name in self.vision_parameter_names)
        self.progress()
        return PolicyOutput(scores[0], scores[1].detach(), scores[2] if self.needs_entropy else scores[2].detach())

    def compute_shared_prefix_scores(self, inputs: PackedInputs) -> Tensor:
        build_mask: Callable = build_block_mask if self.is_compiled else partial(build_dense_mask, dtype=self.dtype)
        window_size = getattr(self.text_config, "sliding_window", None)
        layer_types = getattr(self.text_config, "layer_types", None) or ()
        if "sliding_attention" in layer_types:
            masks = {"full_attention": build_mask(inputs, None), "sliding_attention": build_mask(inputs, window_size)}
        elif "linear_attention" in layer_types:
            masks = {"full_attention": build_mask(inputs, None), "linear_attention": build_recurrent_layout(inputs)}
        else:
            masks = build_mask(inputs, None if layer_types else window_size)
        model_inputs: Row = {key: value for key, value in inputs.image_inputs.items() if not is_per_token_input(key)}
        model_inputs |= {"attention_mask": masks, "position_ids": inputs.position_ids[..., None, :]}
        output = self.call_model(self.base.base_model, inputs.input_ids[None], inputs.is_completion, model_inputs)
        hidden_states = output.last_hidden_state[0]  # (T, hidden size)

        # Logits exist for one chunk at a time. The backward pass recomputes all chunks but the last.
        chunk_count = math.ceil(len(inputs.target_ids) / max(256, self.max_pack_tokens // 4)) or 1
        chunks = zip(inputs.logit_index.tensor_split(chunk_count), inputs.target_ids.tensor_split(chunk_count))  # noqa: B905
        options = (self.temperatures, self.needs_entropy)
        scores = []
        for chunk_number, (logit_index, target_ids) in enumerate(chunks, 1):
            function = self.head_logprobs if chunk_number == chunk_count else checkpoint_activations(self.head_logprobs)
            scores.append(function(self.head, hidden_states[logit_index], target_ids.clone(), *options))
        return torch.cat(scores, 1)

    def compute_padded_scores(self, groups: list[Group], batch_size: int) -> Tensor:
        pairs = [(group.prompt, sample) for group in groups for sample in group.samples]
        return torch.cat([self.score_padded_batch(batch) for batch in itertools.batched(pairs, batch_size)], 1)

    def score_padded_batch(self, pairs: Sequence[tuple[Prompt, Sample]]) -> Tensor:
        """Run the model's own forward pass. A causal model needs no attention mask for right padding."""
        shape = (len(pairs), max(len(prompt.ids) + len(sample.ids) for prompt, sample in pairs))
        ids = np.full(shape, self.pad_id)
        is_completion, is_target, is_image_prompt = np.zeros((3, *shape), dtype=bool)
        for row, (prompt, sample) in enumerate(pairs):
            start = len(prompt.ids)
            end = start + len(sample.ids)
            ids[row, :end] = prompt.ids + sample.ids
            is_completion[row, start:] = True
            is_target[row, start:end] = get_loss_mask(sample)
            is_image_prompt[row, :start] = bool(prompt.images)

        image_prompts = [prompt for prompt, _ in pairs if prompt.images]
        inputs = process_images(self.processor, image_prompts) if image_prompts else {}
        for key in filter(is_per_token_input, list(inputs)):
            values = inputs.pop(key)[0]
            if key.endswith("token_type_ids"):
                mask = torch.from_numpy(is_image_prompt[:, :-1])
                inputs[key] = values.new_zeros(mask.shape).masked_scatter(mask, values)

        to_tensor = partial(torch.tensor, device=self.base.device)
        logit_index = to_tensor(np.flatnonzero(is_target[:, 1:]))  # (N,)
        # Only the loss tokens pass through the head. The model still applies its own logit transformations.
        head = self.base.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, arguments: arguments[0].flatten(0, 1)[None, logit_index]):
            logits = self.call_model(self.base, to_tensor(ids[:, :-1]), to_tensor(is_completion[:, :-1]), inputs).logits
        if logits.shape[:2] != (1, len(logit_index)):  # the model used the head's weight without calling the module
            logits = logits.flatten(0, 1)[None, logit_index]
        return self.token_logprobs(logits[0], to_tensor(ids[is_target]), self.temperatures, self.needs_entropy)

    def call_model(self, module: nn.Module, input_ids: Tensor, is_completion: Tensor, inputs: Row) -> Any:
        """Run `module`. A sampled image placeholder must not be matched to an image, so it is passed as padding."""
        inputs |= move_inputs(inputs, input_ids.device, self.dtype)
        if "pixel_values" not in inputs:
            return module(input_ids=input_ids, use_cache=False, **inputs)
        is_placeholder = is_completion & torch.isin(input_ids, input_ids.new_tensor(self.placeholder_ids))
        masked_ids = input_ids.masked_fill(is_placeholder, self.pad_id)

        def restore_placeholders(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            # A model that changed the ids, such as Gemma 4, embeds placeholders as padding in generation too.
            return input_ids if arguments[0].equal(masked_ids) else None

        with self.base.get_input_embeddings().register_forward_pre_hook(restore_placeholders):
            return module(input_ids=masked_ids, use_cache=False, **inputs)

    def select_layout(self, prompts: list[Prompt], process_group: ProcessGroup, cleanup: ExitStack) -> None:
        if self.base.config.model_type in DELTA_NET_MODELS:
            for module in (x for x in self.base.modules() if type(x).__name__.endswith("GatedDeltaNet")):
                wrap_forward(module, partial(partial, run_delta_net, module), cleanup)
            if self.device.type == "cuda" and not has_fla(self.device, self.dtype):
                log_message(
                    "Linear attention runs without its fast kernels. They require bf16 and rlkit's hybrid extra."
                )
        with torch.no_grad(), ExitStack() as probe_cleanup:
            if is_fsdp_enabled():  # before sharding, the model runs on one CPU thread
                truncate_layer_lists(self.base, probe_cleanup)
            if self.base.config.model_type in DELTA_NET_MODELS:  # fla would autotune more kernels for the reference
                modeling = sys.modules[type(self.base).__module__]
                fallback = get_reference_delta_rule(modeling)
                probe_cleanup.enter_context(mock.patch.object(modeling, "torch_chunk_gated_delta_rule", fallback))
            reason = max(all_gather_objects(self.get_unsupported_reason(prompts), process_group))
        if reason:
            log_message(f"Training on padded batches, without shared prompts, because {reason}.")
            self.layout = "padded"

    def get_unsupported_reason(self, prompts: list[Prompt]) -> str:
        """Return why the shared-prefix layout is unsupported, or "" if it reproduces the model's forward pass."""
        layer_types = set(getattr(self.text_config, "layer_types", None) or ())
        has_convolution = any(isinstance(module, nn.Conv1d) for module in self.base.get_decoder().modules())
        is_standard = layer_types <= {"full_attention", "sliding_attention"} and not has_convolution
        is_standard = is_standard and self.base._supports_attention_backend
        if not is_standard and self.base.config.model_type not in DELTA_NET_MODELS:
            return "the model has layers other than transformers' standard attention"
        if self.has_dynamic_rope:
            return "the model's RoPE depends on the sequence length"
        text_prompt = Prompt([5, 6, 7] if prompts[0].images else prompts[0].ids[-16:])
        image_prompt = next((prompt for prompt in prompts if prompt.images), text_prompt)
        ids = [(10 + 7 * index) % self.text_config.vocab_size for index in range(12)]
        samples = [Sample(ids, None, "stop", ""), Sample(ids[:2:-1], None, "stop", "")]
        inputs = self.build_pack([Group(text_prompt, samples), Group(image_prompt, samples)], self.base.device).inputs
        is_bidirectional = getattr(self.text_config, "use_bidirectional_attention", None) == "vision"
        if inputs.image_inputs and (is_bidirectional or "token_type_ids" in inputs.image_inputs):
            return "the model's image tokens attend bidirectionally"
        try:
            expected_lp = self.compute_padded_scores(inputs.groups, 1)[0]
            # The head is compared separately, because bf16 noise in the log-probs would hide a small logit scale.
            model_inputs = {"input_ids": inputs.target_ids[None], "use_cache": False}
            logits = self.head(self.base.base_model(**model_inputs).last_hidden_state).float()
            if (logits - self.base(**model_inputs).logits).norm() > 0.01 * logits.norm():
                return "the model transforms its logits in an unknown way"
            difference = (self.compute_shared_prefix_scores(inputs)[0] - expected_lp).abs().mean().item()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            return f"a trial pack raised {error!r:.100}"
        tolerance = (1e-4 if self.dtype == torch.float32 else 0.1) / self.temperatures[0]
        return "" if difference < tolerance else f"a trial pack's log-probs differ by {difference:.2g}"

    def get_attention_tiles(self) -> dict[str, int] | None:
        """Return FlexAttention's kernel options, or None if it is unusable. It has no backward pass on CPU."""
        is_supported = self.base._supports_flex_attn or self.base.config.model_type in UNDECLARED_FLEX_MODELS
        if self.layout == "padded" or not is_supported:
            return None
        head_dim = get_max_head_dim(self.text_config)
        return select_attention_tiles(get_shared_memory_bytes(self.device), head_dim, self.dtype)

    def apply_memory_plan(self, plan: MemoryPlan, cleanup: ExitStack) -> None:
        """Set the pack size, compile, and enable activation checkpointing. `cleanup` restores the model."""
        decoder = self.base.get_decoder()
        self.max_pack_tokens = plan.pack_tokens
        # The limit also counts the graphs of vLLM and of earlier runs.
        cleanup.enter_context(torch._dynamo.config.patch(recompile_limit=64))
        cleanup.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a new plan for each sequence length
        tiles = self.get_attention_tiles()
        if tiles is not None:
            self.is_compiled = True
            override_attention(
                decoder.config, f"rlkit_{derive_seed(tiles)}", partial(run_flex_attention, tiles), cleanup
            )
        elif self.layout == "shared_prefix":
            self.max_pack_tokens = min(plan.pack_tokens, MAX_DENSE_MASK_TOKENS)
            if self.device.type == "cuda":
                log_message("Training uncompiled, because FlexAttention does not support this model on this GPU.")
        if self.is_compiled or self.device.type == "cuda":
            cleanup.enter_context(torch._dynamo.config.patch(specialize_float=True))
            self.head_logprobs = compile_dynamically(compute_head_logprobs)
            self.token_logprobs = compile_dynamically(compute_token_logprobs)
        for layer in self.list_decoder_layers():
            if self.is_compiled:
                wrap_forward(layer, compile_dynamically, cleanup)
            if plan.checkpoint_activations:
                wrap_forward(layer, checkpoint_activations, cleanup)
        for module in set(self.base.modules()) - set(decoder.modules()):  # a vision tower has many patches per token
            if isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer):
                wrap_forward(module, checkpoint_activations, cleanup)
        if self.base.config.model_type == "qwen2_5_vl" and supports_flash_attention(self.device, self.dtype):
            # transformers passes all windows in one call only if the name contains "flash".
            override_attention(self.base.config.vision_config, "rlkit_flash", run_window_attention, cleanup)

    def list_decoder_layers(self) -> list[nn.Module]:
        decoder = self.base.get_decoder()
        class_names = decoder._no_split_modules or self.base._no_split_modules or ()
        return [module for module in decoder.modules() if type(module).__name__ in class_names]

    def shard_parameters(self) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.is_sharded = True
        text_parameters = {*self.base.get_decoder().parameters(), *self.base.get_output_embeddings().parameters()}
        trainable = get_trainable_parameters(self.base)
        self.vision_parameter_names = [name for name in trainable if trainable[name] not in text_parameters]
        mesh = dist.init_device_mesh(self.device.type, (get_world_size(),))
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in self.list_decoder_layers():
            fully_shard(layer, mesh=mesh, mp_policy=precision, reshard_after_forward=is_resharding_enabled())
        fully_shard(self, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
        for module in self.base.modules():
            # Dynamo treats head_dim as a dynamic dimension when _is_fsdp_managed_module is True.
            module._is_fsdp_managed_module = False

    def reshard_parameters(self) -> None:
        """After a forward pass with no backward pass, FSDP would reuse its gathered copy of the weights."""
        for module in self.modules() if self.is_sharded else ():
            getattr(module, "reshard", lambda: None)()

    def iterate_generator_weights(self) -> Weights:
        """Yield the full tensors of a model without adapters. LoRA is merged into copies, never into the base."""
        for name, tensor in get_named_weights(self.base).items():
            if ".lora_" in name:
                continue
            value = gather_full_tensor(tensor)
            if name.endswith(".base_layer.weight"):
                layer = self.base.get_submodule(name.removesuffix(".base_layer.weight"))
                (adapter,) = layer.active_adapters
                lora_a = gather_full_tensor(layer.lora_A[adapter].weight).float()
                lora_b = gather_full_tensor(layer.lora_B[adapter].weight).float()
                delta = (lora_b @ lora_a).T if layer.fan_in_fan_out else lora_b @ lora_a
                value = torch.add(value, delta, alpha=layer.scaling[adapter])
                if self.dtype != torch.float32:
                    value = round_stochastically(value, derive_seed(name))
            yield name.replace(".base_layer.", "."), value
            self.progress()


def truncate_layer_lists(model: Model, cleanup: ExitStack) -> None:
    """Until `cleanup` closes, keep only as many leading layers as it takes to include each layer type."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or [""]
    layer_count = 1 + max(map(layer_types.index, layer_types))
    for module in list(model.modules()):
        is_layer_list = isinstance(module, nn.ModuleList) and len(module) > layer_count
        if is_layer_list and isinstance(module[0], transformers.modeling_layers.GradientCheckpointingLayer):
            cleanup.callback(module.extend, module[layer_count:])
            del module[layer_count:]


def supports_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


# 8. Model and optimizer ###############################################################################################

GRADIENT_BUCKET_BYTES = 2**27


def select_dtype(bf16: bool | None, device: torch.device) -> torch.dtype:
    return select_dtype_for_capability(
        bf16, torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    )


def select_dtype_for_capability(bf16: bool | None, capability: tuple[int, int] | None) -> torch.dtype:
    """`capability` is the GPU's compute capability, or None on CPU."""
    has_native_bf16 = capability is not None and capability >= (8, 0)
    if bf16 and capability and not has_native_bf16:
        raise RunError(f"bf16 requires compute capability 8.0, and this GPU has {capability}. Unset bf16 to use fp32.")
    return torch.bfloat16 if (has_native_bf16 if bf16 is None else bf16) else torch.float32


def load_pretrained(auto_class: Any, name: str, **options: object) -> Any:
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot load {name}: {' '.join(str(error).split()):.300}") from None


def load_weights(auto_class: type, name: str, role: str = "language model", **options: object) -> Model:
    # `accelerate launch` sets this variable, and transformers then leaves the weights zero on local ranks above 0.
    with mock.patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model, report = load_pretrained(auto_class, name, output_loading_info=True, use_kernels=False, **options)
    if report["missing_keys"]:
        raise RunError(f"{name} is not a {role}: its checkpoint has no {min(report['missing_keys'])}.")
    return model


def load_config_and_processor(
    name: str, trust_remote_code: bool, revision: str | None = None, processor_kwargs: Row | None = None
) -> tuple[ModelConfig, Processor]:
    """For an adapter, return its base model's config, and its own tokenizer if it has one."""
    base_name, base_revision = resolve_base_model(name, revision)
    load = partial(load_pretrained, trust_remote_code=trust_remote_code)
    model_config = load(transformers.AutoConfig, base_name, revision=base_revision)
    if base_name != name and not transformers.utils.has_file(name, "tokenizer_config.json", revision=revision):
        name = base_name
        revision = base_revision
    auto_class = transformers.AutoProcessor if is_vision_model(model_config) else transformers.AutoTokenizer
    processor = load(auto_class, name, revision=revision, **processor_kwargs or {})
    image_processor = getattr(processor, "image_processor", None)
    known_keys = [*vars(processor), *image_processor.valid_kwargs.__annotations__] if image_processor else []
    for key in sorted((processor_kwargs or {}).keys() - known_keys):  # transformers ignores unknown ones
        raise RunError(f"processor_kwargs has '{key}', which {name} does not use.{format_suggestion(key, known_keys)}")
    return model_config, processor


def resolve_base_model(name: str, revision: str | None) -> tuple[str, str | None]:
    """Return the name and revision of an adapter's base model, or else the arguments."""
    if not Path(name).is_dir() and (name.count("/") > 1 or name.startswith((".", "/"))):
        raise RunError(f"The model directory {name} does not exist.")
    with suppress(OSError, ValueError):  # loading `name` as a model gives a better message
        if path := transformers.utils.find_adapter_config_file(name, revision=revision):
            adapter_config = json.loads(Path(path).read_text())
            return adapter_config["base_model_name_or_path"], adapter_config.get("revision")
    return name, revision


def is_vision_model(model_config: ModelConfig) -> bool:
    return getattr(model_config, "vision_config", None) is not None


def get_model_class(model_config: ModelConfig) -> Any:
    is_vision = is_vision_model(model_config)
    return transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM


def get_tokenizer(processor: Processor) -> Tokenizer:
    return getattr(processor, "tokenizer", processor)


def get_eos_ids(processor: Processor, generation_config: transformers.GenerationConfig) -> list[int]:
    ids = np.hstack([get_tokenizer(processor).eos_token_id, generation_config.eos_token_id]).tolist()
    return sorted({int(token) for token in ids if token is not None})


def get_max_head_dim(text_config: ModelConfig) -> int:
    layers = text_config.per_layer_config
    return max(vars(layer).get("head_dim") or layer.hidden_size // layer.num_attention_heads for layer in layers)


def get_named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with each tied tensor once."""
    persistent = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if name in persistent}


def get_trainable_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def has_adapter(model: Model) -> bool:
    return hasattr(model, "peft_config")


def create_uninitialized_model(
    model_config: ModelConfig, dtype: torch.dtype, device: torch.device | str, trust_remote_code: bool
) -> Model:
    from transformers.initialization import no_init_weights

    with torch.device(device), no_init_weights():
        model_class = get_model_class(model_config)
        model = model_class.from_config(copy.deepcopy(model_config), dtype=dtype, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model


def load_base_model(config: Config, model_config: ModelConfig, dtype: torch.dtype) -> Model:
    name, revision = resolve_base_model(config.model_name_or_path or model_config.name_or_path, config.model_revision)
    options: Row = {"trust_remote_code": config.trust_remote_code, "revision": revision}
    options["dtype"] = dtype if dtype == torch.float32 else "auto"  # an fp32 checkpoint keeps its precision
    return load_weights(get_model_class(model_config), name, **options)


def load_model(config: Config, model_config: ModelConfig, dtype: torch.dtype) -> Model:
    model = load_base_model(config, model_config, dtype)
    if model_config.name_or_path == config.model_name_or_path:
        return model
    try:
        peft_class = importlib.import_module("peft").PeftModel
        return peft_class.from_pretrained(
            model, config.model_name_or_path, is_trainable=True, revision=config.model_revision
        )
    except RuntimeError as error:
        raise RunError(
            f"The adapter {config.model_name_or_path} does not fit {model_config.name_or_path}. If its embeddings were"
            f" resized, resize the base model, load the adapter, and pass model= to rlkit.train. {error!s:.300}"
        ) from None


def has_modified_embeddings(model: Model, config: Config, dtype: torch.dtype) -> bool:
    """Return whether the embeddings differ from the base checkpoint's, so that an adapter must store them."""
    try:
        original = load_base_model(config, model.config, dtype)
    except RunError:
        return True
    for accessor in ("get_input_embeddings", "get_output_embeddings"):
        weight = getattr(model, accessor)().weight
        if not weight.equal(getattr(original, accessor)().weight.to(weight)):
            return True
    return False


def add_lora_adapter(model: Model, config: Config) -> Model:
    import peft

    modules = dict(model.named_modules())
    linear_types = (nn.Linear, transformers.pytorch_utils.Conv1D)
    head = model.get_output_embeddings()
    linear_names = [name for name, module in modules.items() if type(module) in linear_types and module is not head]
    decoder_modules = set(model.get_decoder().modules())
    targets = [] if config.lora_target_modules else [name for name in linear_names if modules[name] in decoder_modules]
    for target in config.lora_target_modules:
        matches = (
            linear_names if target == "all-linear" else [name for name in modules if f".{name}".endswith(f".{target}")]
        )
        is_fused_expert = target in ("gate_proj", "up_proj", "down_proj") and any(
            x.endswith(".experts") for x in modules
        )
        if not matches and not is_fused_expert:
            suggestion = format_suggestion(target, {name.rpartition(".")[2] for name in modules})
            raise RunError(f"lora_target_modules names '{target}', which the model does not have.{suggestion}")
        targets += [f"{name}.linear" if f"{name}.linear" in linear_names else name for name in matches]  # Gemma 4
    if not targets:
        raise RunError("lora_target_modules names only fused expert weights, which LoRA cannot adapt here.")
    matrices = [name.removesuffix(".weight") for name, weight in model.named_parameters() if weight.ndim > 1]
    for label, names in (("adapts", targets), ("does not adapt", set(matrices) - set(targets))):
        patterns = sorted({re.sub(r"\.\d+\b", ".*", name) for name in names})
        log_message(f"LoRA {label}: {', '.join(patterns)}.")
    torch.manual_seed(config.seed)
    lora_config = peft.LoraConfig("CAUSAL_LM", r=config.lora_r, lora_alpha=config.lora_alpha, target_modules=targets)
    return peft.get_peft_model(model, lora_config, revision=config.model_revision)


def validate_adapter(model: Model) -> None:
    """`Policy.iterate_generator_weights` merges only plain LoRA on linear layers."""
    pattern = re.compile(r"lora_(?![AB]\.[^.]+\.weight)|modules_to_")
    unsupported = [name for name, _ in model.named_parameters() if pattern.search(name)]
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if hasattr(module, "base_layer") and (type(module).__name__ != "Linear" or module in embeddings):
            unsupported.append(name)
    adapter = model.active_peft_config
    is_plain_lora = adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None)
    if unsupported or len(model.peft_config) > 1 or not is_plain_lora:
        found = unsupported[:1] or adapter
        raise RunError(f"rlkit trains one plain LoRA adapter on linear layers other than the head. Found {found}.")


def cast_model(model: Model, dtype: torch.dtype, device: torch.device | None) -> dict[str, Tensor]:
    """Cast in place. Return the original values of the trainable parameters and of the frozen ones that it rounds."""
    original_values = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            original_values[name] = parameter.detach()
        elif parameter.dtype not in (dtype, torch.bfloat16):
            original_values[name] = parameter.detach().cpu()
        parameter.data = parameter.data.to(device, dtype)
    if device:
        model.to(device)
    return original_values


class MasterWeightOptimizer:
    """AdamW on fp32 master weights, since most updates at a learning rate of 1e-6 are below one bf16 ulp.

    Owns the reference weights and the gradient reduction. In fp32, the parameters are their own master weights.
    """

    def __init__(self, model: Model, policy: Policy, original_values: dict[str, Tensor], config: Config) -> None:
        self.model = model
        self.policy = policy
        self.parameters = get_trainable_parameters(model)
        self.has_separate_masters = policy.dtype != torch.float32
        self.masters = dict(self.parameters)
        self.hooks = ExitStack()
        for name, parameter in self.parameters.items():
            parameter.grad = None
            original_value = original_values.pop(name)
            if self.has_separate_masters:
                self.masters[name] = distribute_like(parameter, original_value).to(torch.float32, copy=True)
                hook = partial(accumulate_master_gradient, self.masters[name])
                self.hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        self.frozen_values = original_values
        self.reference = clone_tensors(self.parameters) if config.beta else {}
        parameter_groups = [
            {"params": [x for x in self.masters.values() if x.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [x for x in self.masters.values() if x.ndim <= 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            parameter_groups,
            config.learning_rate,
            (config.adam_beta1, config.adam_beta2),
            config.adam_epsilon,
            fused=True,
        )
        for master in self.masters.values():  # allocated lazily, the moments would fragment the activation memory
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self.adamw.state[master] = {"step": torch.zeros((), device=master.device).float(), **moments}

    def backward(self, loss: Tensor) -> None:
        scale = get_world_size() if self.policy.is_sharded else 1  # FSDP averages gradients, and the loss is a sum
        (loss * scale).backward()
        self.policy.progress()

    def clip_gradients(self, max_norm: float) -> float:
        """Sum the gradients over ranks, unless FSDP has, and return their norm before clipping."""
        gradients = []
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        if get_world_size() > 1 and not self.policy.is_sharded:
            for bucket in batch_by_length([gradient.nbytes for gradient in gradients], GRADIENT_BUCKET_BYTES):
                all_reduce_bucket([gradients[index] for index in bucket])
        return gather_full_tensor(nn.utils.clip_grad_norm_(self.masters.values(), max_norm)).item()

    def step(self, learning_rate: float) -> None:
        for parameter_group in self.adamw.param_groups:
            parameter_group["lr"] = learning_rate
        self.policy.reshard_parameters()
        self.adamw.step()
        self.adamw.zero_grad()
        self.copy_masters_to_model()

    def copy_masters_to_model(self) -> None:
        if self.has_separate_masters:
            copy_tensors(self.parameters, self.masters)

    @contextmanager
    def use_reference_weights(self) -> Iterator[None]:
        """Temporarily set the trainable parameters to their initial values."""
        current_values = self.masters if self.has_separate_masters else clone_tensors(self.parameters)
        try:
            copy_tensors(self.parameters, self.reference)
            yield
        finally:
            self.policy.reshard_parameters()
            copy_tensors(self.parameters, current_values)

    def get_state_dict(self) -> dict[str, Tensor]:
        """The keys are part of the checkpoint format: weights/, step/, exp_avg/ and exp_avg_sq/, then the name."""
        state = {}
        for name, master in self.masters.items():
            state[f"weights/{name}"] = master.detach()
            state |= {f"{key}/{name}": value for key, value in self.adamw.state[master].items()}
        return state

    def close(self) -> None:
        """Free the optimizer state, and leave the model with its full-precision values."""
        self.hooks.close()
        self.adamw.zero_grad()
        self.adamw.state.clear()
        self.adamw.param_groups.clear()
        if not self.policy.is_sharded:
            values = self.frozen_values | self.masters
            for name, parameter in self.model.named_parameters():
                parameter.data = values.get(name, parameter).detach().to(self.policy.device)
            if not has_adapter(self.model):
                self.model.float()
        for tensors in (self.masters, self.reference, self.frozen_values):
            tensors.clear()


def accumulate_master_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def all_reduce_bucket(tensors: list[Tensor]) -> None:
    if len(tensors) == 1:
        dist.all_reduce(tensors[0])
        return
    bucket = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(bucket)
    for tensor, values in zip(tensors, bucket.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


def clone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def copy_tensors(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


def get_learning_rate(config: Config, step: int, total_steps: int) -> float:
    warmup_steps = math.ceil(config.warmup_steps * (total_steps if config.warmup_steps < 1 else 1))
    if step < warmup_steps:
        return config.learning_rate * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / max(1, total_steps - warmup_steps)
    if config.lr_scheduler_type == "linear":
        return config.learning_rate * (1 - progress)
    if config.lr_scheduler_type.startswith("cosine"):
        options = config.lr_scheduler_kwargs
        min_rate = options.get("min_lr", options.get("min_lr_rate", 0) * config.learning_rate)
        return min_rate + (config.learning_rate - min_rate) * (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate


# 9. Generators ########################################################################################################

TESTED_VLLM_VERSIONS = ("0.26", "0.36")
VLLM_PYTHON_VERSIONS = "3.12 to 3.14"
VLLM_OUTPUT_TOKENS = 32  # per partial output, which serves only as a progress signal
MAX_DECODE_STEPS = 8  # per call of vLLM's scheduler
REPLAYABLE_BACKENDS = {"FlashAttentionBackend", "TritonAttentionBackend", "QwenGDNAttentionBackend"}
VLLM_DEFAULTS = {
    "generation_config": "vllm",  # ignore the model's sampling defaults
    "logprobs_mode": "processed_logprobs",
    "max_num_seqs": 512,  # the largest batch for which vLLM captures a CUDA graph by default
    "mm_processor_cache_gb": 0,
    "stream_interval": VLLM_OUTPUT_TOKENS,
}


class SampleRequest(NamedTuple):
    """Sample `index` of the `sampling.n` samples of a prompt."""

    prompt: Prompt
    sampling: Sampling
    index: int  # type: ignore[assignment]
    replica: int = 0


class Generator(Protocol):
    """A custom generator needs `load` and `sample`. The other members have defaults."""

    replica_count: int = 1  # engines that receive a call's prompts in turn

    def load(self, version: str, weights: Weights) -> Checksums:
        """Load all tensors, named as in transformers. Return `checksums` of the values read back from the engine."""
        raise RunError("The generator has no `load` method.")

    def sample(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> list[list[Sample]]:
        """Return `sampling.n` samples per prompt, and call `progress` as tokens are generated."""
        raise RunError("The generator has no `sample` method.")

    def start(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> None:
        """Begin the work of a later `sample` call with the same arguments."""
        raise RunError("max_staleness requires a generator with a `start` method.")

    def poll(self, requests: dict[str, SampleRequest], progress: Progress) -> dict[str, Sample]:
        """Start the new ones of the outstanding `requests`, generate briefly, and return those that have finished.

        This default finishes all of them with `sample`.
        """
        batches: dict[str, dict[str, SampleRequest]] = defaultdict(dict)
        for request_id, request in requests.items():
            sampling = request.sampling  # with n=1, a lower max_tokens gives a prefix of the same sample
            batches[repr(replace(sampling, max_tokens=0) if sampling.n == 1 else sampling)][request_id] = request
        finished = {}
        for batch in batches.values():
            prompts = {id(request.prompt): request.prompt for request in batch.values()}
            sampling = max((request.sampling for request in batch.values()), key=lambda x: x.max_tokens)
            samples = dict(zip(prompts, self.sample(list(prompts.values()), sampling, progress), strict=True))
            for request_id, request in batch.items():
                sample = samples[id(request.prompt)][request.index]
                limit = request.sampling.max_tokens
                finish = "length" if len(sample.ids) > limit else sample.finish
                logprobs = sample.logprobs and sample.logprobs[:limit]
                finished[request_id] = Sample(sample.ids[:limit], logprobs, finish, sample.version)
        return finished

    def sleep(self) -> None:
        """Free memory for the update. The next call is `load`."""
        return

    def close(self) -> None:
        return

    def get_metrics(self) -> Metrics:
        return {}

    def run_on_leader(self, rollout: Callable[[], list[Group]]) -> list[Group]:
        """Of the ranks that share this generator, only the first calls `rollout`. The others return no groups."""
        return rollout()


class CustomGenerator(Generator):
    """Adds the protocol's defaults to the `generator` argument of `train`."""

    def __init__(self, generator: Generator) -> None:
        for name in vars(Generator):
            if not name.startswith("_") and hasattr(generator, name):
                setattr(self, name, getattr(generator, name))


class IdleGenerator(Generator):
    """For ranks above 0 in server mode, where rank 0 makes all requests."""

    def load(self, version: str, weights: Weights) -> Checksums:
        return checksums(weights)

    def run_on_leader(self, rollout: Callable[[], list[Group]]) -> list[Group]:
        return []


class TensorParallelGenerator(CustomGenerator):
    """Ranks that share a vLLM engine must make identical calls, so the first broadcasts its calls to the others."""

    def __init__(self, generator: VllmGenerator, progress: Progress) -> None:
        super().__init__(generator)
        del self.run_on_leader  # the copy would shadow this class's method
        self.generator = generator
        self.progress = progress
        for name in ("sample", "start", "poll"):
            setattr(self, name, partial(self.call_on_all_ranks, name))

    def call_on_all_ranks(self, method_name: str, *arguments: object) -> object:
        self.broadcast((method_name, arguments[:-1]))  # the last argument is `progress`
        return getattr(self.generator, method_name)(*arguments)

    def run_on_leader(self, rollout: Callable[[], list[Group]]) -> list[Group]:
        if dist.get_rank(self.generator.process_group) == 0:
            try:
                return rollout()
            finally:
                self.broadcast(None)
        while call := self.broadcast(None):
            try:
                getattr(self.generator, call[0])(*call[1], self.progress)
            except Exception:  # the leader gets the same error, and its rollout may handle it
                traceback.print_exc()
        return []

    def broadcast(self, call: tuple | None) -> tuple | None:
        calls = [call]
        dist.broadcast_object_list(calls, group=self.generator.process_group, group_src=0)
        return calls[0]


class SampleStream:
    """Submit prompts at any time, and receive each sample when it finishes. Seeds come only from the prompts."""

    def __init__(self, generator: Generator, weight_sync: WeightSync, watchdog: Watchdog) -> None:
        self.generator = generator
        self.weight_sync = weight_sync
        self.watchdog = watchdog
        self.name = secrets.token_hex(8)
        self.keys: dict[str, Any] = {}  # by request id
        self.pending: dict[str, SampleRequest] = {}
        self.prompt_count = 0

    def submit(self, key: object, prompt: Prompt, sampling: Sampling) -> None:
        replica = self.prompt_count % self.generator.replica_count
        for index in range(sampling.n):
            request_id = f"{self.name}-{self.prompt_count}-{index}"
            self.pending[request_id] = SampleRequest(prompt, sampling, index, replica)
            self.keys[request_id] = key
        self.prompt_count += 1
        self.watchdog.report_progress()

    def poll(self) -> list[tuple[Any, int, Sample]]:
        """Generate briefly. Return the key, the index within `sampling.n`, and the sample, for each that finished."""
        if not self.pending:
            return []
        with self.watchdog.track_phase("generation", is_progress=False):
            finished = self.generator.poll(self.pending, self.watchdog.report_progress)
        results = []
        for request_id, sample in finished.items():
            request = self.pending.pop(request_id)
            self.weight_sync.accept_sample(sample, request.sampling, max_staleness=0)
            results.append((self.keys.pop(request_id), request.index, sample))
        return results


def get_batch_key(prompts: list[Prompt], sampling: Sampling) -> int:
    return derive_seed([(prompt.seed, prompt.ids) for prompt in prompts], sampling)


def split_by_prompt(samples: Iterable[Sample], sampling: Sampling) -> list[list[Sample]]:
    return [list(batch) for batch in itertools.batched(samples, sampling.n)]


def require_vllm() -> None:
    if not importlib.util.find_spec("vllm"):
        raise RunError(
            f"vLLM is not installed. It requires Python {VLLM_PYTHON_VERSIONS}, and this is {sys.version.split()[0]}."
            " In such an environment, install rlkit's vllm extra (pip install -e '.[vllm]'). Or set use_vllm: false."
        )


def check_engine_options(options: Row) -> None:
    """Refuse vLLM features whose weights the trainer cannot provide."""
    if options.get("quantization"):
        raise RunError("The engine option quantization is unsupported: quantized weights cannot be synced exactly.")
    speculative_config = options.get("speculative_config")
    has_draft_model = speculative_config and not re.match("ngram|suffix", speculative_config.get("method") or "")
    if has_draft_model and options.get("load_format") == "dummy":
        raise RunError(
            "A draft model in speculative_config would keep random weights. Use ngram, or vllm_mode: server."
        )


class VllmGenerator(Generator):
    """vLLM in this process, through its public API. Private attributes appear only in the functions that follow."""

    def __init__(self, model: str, dtype: torch.dtype, **options: Any) -> None:
        check_engine_options(options)
        require_vllm()
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        trust_remote_code = options.get("trust_remote_code", False)
        model_config = transformers.AutoConfig.from_pretrained(
            model, trust_remote_code=trust_remote_code, revision=options.get("revision")
        )
        self.meta_model = create_uninitialized_model(model_config, dtype, "meta", trust_remote_code)
        self.dtype = dtype
        self.version = ""
        self.can_sleep = options.get("enable_sleep_mode", False)
        self.is_asleep = False
        self.samples: dict[str, Sample] = {}  # by request id, until collected
        self.unfinished_ids: set[str] = set()
        self.prefetched_batches: set[int] = set()
        self.engine_step_count = 0  # forward passes since a prefetched batch was last collected
        with ExitStack() as cleanup:
            self.llm = cleanup.enter_context(open_vllm(model, dtype, options))
            self.cleanup = cleanup.pop_all()
        self.max_model_len = self.llm.llm_engine.model_config.max_model_len
        self.process_group = importlib.import_module("vllm.distributed").get_tp_group().cpu_group

    def load(self, version: str, weights: Weights) -> Checksums:
        self.wake_up("weights")
        reload_vllm_weights(self.llm, self.convert_to_checkpoint_names(weights))
        self.wake_up("kv_cache")
        self.is_asleep = False
        if not self.prefetched_batches:  # otherwise `cache_salt` keeps new requests from reusing their states
            self.reset_prefix_cache()
        self.version = version
        return self.llm.apply_model(self.read_checksums)[0]

    def convert_to_checkpoint_names(self, weights: Weights) -> Weights:
        """vLLM expects checkpoint names, while transformers renames vision towers and fuses experts on loading."""
        from transformers.core_model_loading import revert_weight_conversion

        empty: Row = {}
        if revert_weight_conversion(self.meta_model, empty) is empty:  # the model has no conversions
            yield from weights
            return
        for _, layer in itertools.groupby(weights, lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
            yield from revert_weight_conversion(self.meta_model, dict(layer)).items()

    def read_checksums(self, model: nn.Module) -> Checksums:
        tensors = []
        for name, parameter in model.named_parameters():
            module = model.get_submodule(name.rpartition(".")[0])
            # With fewer KV heads than ranks, only the K and V parts of the fused projection are replicated.
            has_replicated_heads = getattr(module, "num_kv_head_replicas", 1) > 1
            parts = parameter.split(module.output_partition_sizes) if has_replicated_heads else [parameter]
            tensors += [(name, sum_bits(part.to(self.dtype))) for part in parts]
        names, sums = zip(*tensors, strict=True)
        shards = zip(names, *all_gather_objects(torch.stack(sums).tolist(), self.process_group), strict=True)
        return sum_by_layer((name, sum(set(values))) for name, *values in shards)  # replicas count once

    def reset_prefix_cache(self) -> None:
        self.abort_requests()
        self.llm.llm_engine.reset_encoder_cache()
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM did not reset its prefix cache, which holds states computed with the old weights.")

    def start(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> None:
        self.add_requests(create_requests(prompts, sampling))
        self.prefetched_batches.add(get_batch_key(prompts, sampling))

    def sample(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> list[list[Sample]]:
        requests = create_requests(prompts, sampling)
        try:
            while not self.add_requests(requests):
                self.step_engine(progress)
            for request_id in requests:
                while request_id in self.unfinished_ids:
                    self.step_engine(progress)
            samples = [self.samples.pop(request_id) for request_id in requests]
            if self.prefetched_batches and (key := get_batch_key(prompts, sampling)) in self.prefetched_batches:
                # Run at least longest_sample / prefetched_batches engine steps per training step, so that the decode
                # batch size stays constant.
                min_steps = max((len(sample.ids) for sample in samples), default=0) / len(self.prefetched_batches)
                while self.unfinished_ids and self.engine_step_count < min_steps:
                    self.step_engine(progress)
                self.prefetched_batches.remove(key)
                self.engine_step_count = 0
        except BaseException:
            self.abort_requests()
            raise
        return split_by_prompt(samples, sampling)

    def poll(self, requests: dict[str, SampleRequest], progress: Progress) -> dict[str, Sample]:
        try:
            if not requests.keys() <= self.samples.keys():
                self.add_requests(requests)
            self.step_engine(progress)
        except BaseException:
            self.abort_requests()
            raise
        finished_ids = self.samples.keys() - self.unfinished_ids
        return {key: self.samples.pop(key) for key in sorted(finished_ids) if key in requests}

    def add_requests(self, requests: dict[str, SampleRequest]) -> bool:
        """Add the new requests. Return False if some must wait for running ones that use another logprobs_mode."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        rendered_prompts = {}
        for request_id, (prompt, sampling, index, _) in requests.items():
            if request_id in self.samples:
                continue
            if not set_logprobs_mode(self.llm, sampling, can_switch=not self.unfinished_ids):
                return False
            if len(prompt.ids) + sampling.max_tokens > self.max_model_len:  # vLLM would truncate the sample
                raise RunError(
                    f"A prompt of {len(prompt.ids)} tokens and max_tokens={sampling.max_tokens} exceed the engine's"
                    f" context of {self.max_model_len} tokens. Raise vllm_max_model_length."
                )
            if id(prompt) not in rendered_prompts:
                rendered_prompts[id(prompt)] = self.render_prompt(prompt)
            shared_keys = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
            parameters = SamplingParams(
                **{key: getattr(sampling, key) for key in shared_keys},
                seed=prompt.seed + index,
                logprobs=0,
                stop=list(sampling.stop),
                stop_token_ids=list(sampling.stop_ids),
                structured_outputs=StructuredOutputsParams(regex=sampling.regex) if sampling.regex else None,
                detokenize=bool(sampling.stop),
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                output_kind=RequestOutputKind.DELTA,
                skip_clone=True,
            )
            self.llm.llm_engine.add_request(request_id, rendered_prompts[id(prompt)], parameters)
            self.samples[request_id] = Sample([], [], "length", self.version)
            self.unfinished_ids.add(request_id)
        return True

    def render_prompt(self, prompt: Prompt) -> Row:
        """Cache keys include the weight version, so that no state computed with other weights is reused."""
        inputs: Row = {"prompt_token_ids": prompt.ids, "cache_salt": self.version}
        if prompt.images:  # vLLM expands the placeholders itself
            inputs["prompt_token_ids"] = self.llm.get_tokenizer().encode(prompt.text, add_special_tokens=False)
            inputs["multi_modal_data"] = {"image": [decode_image(data) for data in prompt.images]}
            hashes = [f"{xxhash.xxh3_128_hexdigest(data)}-{self.version}" for data in prompt.images]
            inputs["multi_modal_uuids"] = {"image": hashes}
        (rendered,) = self.llm.renderer.render_cmpl([inputs])
        if list(rendered["prompt_token_ids"]) != prompt.ids:
            lengths = f"{len(rendered['prompt_token_ids'])} tokens, expected {len(prompt.ids)}"
            raise RunError(f"vLLM expands a prompt's images differently from the trainer ({lengths}).")
        return rendered

    def step_engine(self, progress: Progress) -> None:
        outputs = self.llm.llm_engine.step()
        self.engine_step_count += 1 + vars(self.llm).pop("extra_decode_steps", 0)  # see patch_multi_step_decoding
        for output in outputs:
            (completion,) = output.outputs
            sample = self.samples[output.request_id]
            assert sample.logprobs is not None
            for token, entry in zip(completion.token_ids, completion.logprobs or (), strict=False):
                sample.ids.append(token)
                sample.logprobs.append(entry if type(entry) is float else entry[token].logprob)  # a float if patched
            if output.finished:
                sample.finish = completion.finish_reason
                self.unfinished_ids.remove(output.request_id)
        if outputs:  # an engine can step without generating
            progress()

    def abort_requests(self) -> None:
        self.llm.llm_engine.abort_request(sorted(self.unfinished_ids))  # the same order on every rank
        self.samples.clear()
        self.unfinished_ids.clear()
        self.prefetched_batches.clear()

    def report_capacity(self, shape: RolloutShape) -> None:
        """Compare vLLM's block count with what one training batch needs at the maximum length."""
        vllm_config = self.llm.llm_engine.vllm_config
        cache = vllm_config.cache_config
        prompt_count, sample_count = shape.train_batch
        unused_blocks = (self.max_model_len - shape.max_length) // cache.block_size
        shared_blocks = shape.max_prompt_length // cache.block_size * (1 - 1 / sample_count)
        blocks_per_sample = cache.num_gpu_blocks / cache.kv_cache_max_concurrency - unused_blocks - shared_blocks
        capacity = int(min(cache.num_gpu_blocks / max(1, blocks_per_sample), vllm_config.scheduler_config.max_num_seqs))
        if capacity < prompt_count * sample_count:
            log_message(
                f"vLLM has {cache.num_gpu_blocks} KV cache blocks of {cache.block_size} tokens and max_num_seqs="
                f"{vllm_config.scheduler_config.max_num_seqs}, enough for {capacity} of {prompt_count * sample_count}"
                " samples at the maximum length. Samples that do not fit are queued, which slows generation."
            )

    def sleep(self) -> None:
        if self.can_sleep and not self.is_asleep:
            # vLLM asserts that free GPU memory increased, which fails if another process allocates meanwhile.
            with mock.patch("torch.accelerator.get_memory_info", return_value=(0, 0)):
                self.llm.sleep(level=2)
            self.is_asleep = True

    def wake_up(self, tag: str) -> None:
        if self.is_asleep:
            torch.cuda.empty_cache()  # vLLM maps its own memory, and cannot use PyTorch's cached blocks
            self.llm.wake_up([tag])

    def close(self) -> None:
        del self.llm
        self.cleanup.close()


def create_requests(prompts: list[Prompt], sampling: Sampling) -> dict[str, SampleRequest]:
    key = get_batch_key(prompts, sampling)
    pairs = itertools.product(enumerate(prompts), range(sampling.n))
    return {f"{key}-{group_id}-{index}": SampleRequest(prompt, sampling, index) for (group_id, prompt), index in pairs}


@contextmanager
def open_vllm(model: str, dtype: torch.dtype, options: Row) -> Iterator[Any]:
    """Start an engine. On exit, free its memory and restore the process state that it changed."""
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())  # vLLM sets it to 1
        cleanup.callback(setattr, torch, "set_num_threads", torch.set_num_threads)  # its CPU build disables this
        with preserve_global_state():
            import vllm

            logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel("ERROR")  # checked here
            cleanup.callback(destroy_vllm_process_groups, keep_default_group=dist.is_initialized())
            if not dist.is_initialized():
                init_local_process_group()
            defaults: Row = {"distributed_executor_backend": "external_launcher" if get_world_size() > 1 else "uni"}
            if hasattr(vllm.EngineArgs, "enable_extensible_kv_cache"):
                defaults["enable_extensible_kv_cache"] = False  # it caps PyTorch's allocator, even during sleep
            if options.get("max_num_seqs", 0) > 512 and "compilation_config" not in options:
                defaults["max_cudagraph_capture_size"] = options["max_num_seqs"]
            with track_sleep_allocations(options.get("enable_sleep_mode", False)) as unmapped_allocations:
                llm = vllm.LLM(model, dtype=str(dtype).removeprefix("torch."), **VLLM_DEFAULTS | defaults | options)
        cleanup.callback(release_vllm_memory, llm, unmapped_allocations)
        if ".".join(vllm.__version__.split(".")[:2]) in TESTED_VLLM_VERSIONS:
            patch_vllm_for_speed(llm, cleanup)
        else:
            tested = " and ".join(TESTED_VLLM_VERSIONS)
            log_message(f"vLLM {vllm.__version__} is untested (tested: {tested}). Its speed patches are disabled.")
        yield llm


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """vLLM's start-up reseeds the RNGs, and changes matmul precision, compiler settings and config classes."""
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []))
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            cleanup.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # the legacy getter raises once fp32_precision has been set
            cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cleanup.enter_context(torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.recompile_limit))
        cleanup.enter_context(mock.patch.dict(transformers.CONFIG_MAPPING._extra_content))
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            cleanup.callback(os.environ.update, {name: os.environ[name]} if name in os.environ else {})
            cleanup.callback(os.environ.pop, name, None)
        yield


def reload_vllm_weights(llm: Any, weights: Weights) -> None:
    """`reload_weights` only logs the parameters that it missed, so record which ones the model's loader reports."""
    (model,) = llm.apply_model(lambda model: model)
    load_weights = model.load_weights
    loaded_names: set[str] = set()

    def load_and_record(weights: Weights) -> set[str]:
        names = load_weights(weights)
        loaded_names.update(dict(model.named_parameters()) if names is None else names)
        return loaded_names

    # It would also clear the worker's encoder cache but not the scheduler's, whose entries prefetched requests use.
    model_runner = llm.llm_engine.model_executor.driver_worker.model_runner
    with (
        mock.patch.object(model, "load_weights", load_and_record),
        mock.patch.object(model_runner, "reset_encoder_cache"),
    ):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    for name, _ in model.named_parameters():
        if name not in loaded_names and name.replace(".routed_experts", "") not in loaded_names:
            raise RunError(f"vLLM received no value for its parameter {name}.")


def set_logprobs_mode(llm: Any, sampling: Sampling, can_switch: bool) -> bool:
    """Select the log-probs that `sampling` needs, and return whether they are active. The mode is engine-wide."""
    mode = "raw_logprobs" if sampling.logprob_temperature == 1 else "processed_logprobs"
    sampler = llm.llm_engine.model_executor.driver_worker.model_runner.sampler
    if can_switch:
        sampler.logprobs_mode = getattr(sampler, "topk_topp_sampler", sampler).logprobs_mode = mode
    return sampler.logprobs_mode == mode


def patch_vllm_for_speed(llm: Any, cleanup: ExitStack) -> None:
    """Optional patches that change the results only by rounding. docs/performance.md has their measurements."""
    if not llm.llm_engine.vllm_config.speculative_config:  # it has its own steps of several tokens
        patch_output_processing(llm.llm_engine.output_processor, cleanup)
        patch_multi_step_decoding(llm, cleanup)


def patch_output_processing(processor: Any, cleanup: ExitStack) -> None:
    """Buffer each request's tokens between partial outputs, and store log-probs as floats, not as dictionaries."""
    process_outputs = processor.process_outputs

    def process_buffered_outputs(outputs: list, packed_logprobs: Any = None, **options: object) -> object:
        values = packed_logprobs and packed_logprobs.logprobs[:, 0].tolist()  # vLLM 0.26 has them in each output
        ready_outputs = []
        for index, output in enumerate(outputs):
            if (state := processor.request_states.get(output.request_id)) is None:
                continue
            buffer = vars(state).setdefault("buffered_ids", [])
            if output.new_token_ids:
                buffer += output.new_token_ids
                if values:
                    start = packed_logprobs.cu_num_generated_tokens[index]
                    state.logprobs_processor.logprobs += values[start : start + len(output.new_token_ids)]
                else:
                    state.logprobs_processor.logprobs += output.new_logprobs.logprobs[:, 0].tolist()
                    output.new_logprobs = None
            has_stop_strings = getattr(state.detokenizer, "stop", None)
            if has_stop_strings or output.finish_reason is not None or len(buffer) >= VLLM_OUTPUT_TOKENS:
                output.new_token_ids = vars(state).pop("buffered_ids")
                ready_outputs.append(output)
        return process_outputs(ready_outputs, **options)

    cleanup.enter_context(mock.patch.object(processor, "process_outputs", process_buffered_outputs))


def patch_multi_step_decoding(llm: Any, cleanup: ExitStack) -> None:
    """Replay a decode step's CUDA graph several times per call of the scheduler.

    Scheduling a step and preparing its inputs take longer than a small model's forward pass. The model runner keeps
    the last tokens on the device, and the scheduler drops those that follow a stop token.
    """
    core = llm.llm_engine.engine_core.engine_core
    executor = core.model_executor
    runner = executor.driver_worker.model_runner
    if not (core.async_scheduling and supports_decode_replay(runner)):
        return
    specs = [group.kv_cache_spec for groups in runner.attn_groups for group in groups]
    state_block_sizes = {spec.block_size for spec in specs if type(spec).__name__ == "MambaSpec"}
    run_graph = runner.cudagraph_manager.run_fullgraph
    sample_tokens = executor.sample_tokens
    graph_keys: list[object] = []  # of the step whose tokens are sampled next; empty if that step used no graph

    def record_and_run_graph(graph_key: object) -> object:
        graph_keys[:] = [graph_key]
        return run_graph(graph_key)

    def sample_repeatedly(grammar_output: object, **options: object) -> object:
        state = runner.execute_model_state
        graph_key = graph_keys.pop() if graph_keys else None
        futures = [sample_tokens(grammar_output, **options)]
        if not (state and graph_key) or grammar_output or state.input_batch.is_prefilling_np.any():
            return futures[0]
        requests = [core.scheduler.requests.get(request_id) for request_id in state.input_batch.req_ids]
        extra_count = min(count_extra_decode_steps(request, state_block_sizes) for request in requests)
        if not extra_count:
            return futures[0]
        llm.extra_decode_steps = extra_count
        for request in requests:
            request.num_computed_tokens += extra_count
            request.num_output_placeholders += extra_count
        for _ in range(extra_count):
            advance_decode_inputs(runner, state.input_batch)
            run_graph(graph_key)
            runner.execute_model_state = state
            futures.append(sample_tokens(None, **options))
        return SimpleNamespace(result=partial(merge_decode_outputs, futures))

    cleanup.enter_context(mock.patch.object(core.scheduler, "num_lookahead_tokens", MAX_DECODE_STEPS - 1))
    cleanup.enter_context(mock.patch.object(runner.cudagraph_manager, "run_fullgraph", record_and_run_graph))
    cleanup.enter_context(mock.patch.object(executor, "sample_tokens", sample_repeatedly))


def supports_decode_replay(runner: Any) -> bool:
    """The attention metadata must stay valid as sequences grow. FlashInfer's, for example, is planned on the host."""
    if not getattr(runner, "cudagraph_manager", None):  # the V1 model runner has none
        return False
    backend_names = {group.backend.__name__ for groups in runner.attn_groups for group in groups}
    has_step_metadata = runner.block_tables.cp_size > 1 or getattr(runner.cache_config, "use_replayssm", False)
    return backend_names <= REPLAYABLE_BACKENDS and not has_step_metadata


def count_extra_decode_steps(request: Any, state_block_sizes: set[int]) -> int:
    """A request must not pass its max_tokens, or the end of a block, at which a recurrent state moves."""
    if request is None or request.sampling_params.stop:  # the scheduler would keep the tokens after a stop string
        return 0
    remaining_tokens = request.num_prompt_tokens + request.max_tokens - request.num_computed_tokens - 1
    block_remainders = [-request.num_computed_tokens % block_size for block_size in state_block_sizes]
    return max(0, min(MAX_DECODE_STEPS - 1, remaining_tokens, *block_remainders))


@torch.inference_mode()
def advance_decode_inputs(runner: Any, batch: Any) -> None:
    """Write the next position's inputs to the buffers that the CUDA graph reads."""
    input_ids = batch.input_ids[: batch.num_reqs]
    input_ids.copy_(runner.req_states.last_sampled_tokens[batch.idx_mapping, 0])
    batch.positions[: batch.num_reqs].add_(1)
    batch.seq_lens[: batch.num_reqs].add_(1)
    runner.block_tables.compute_slot_mappings(
        batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
    )
    runner.model_state.prepare_inputs(batch, runner.req_states)  # M-RoPE positions
    if runner.supports_mm_inputs:
        runner.model_state.encoder_runner.get_inputs_embeds(input_ids, *runner.model_state.gather_mm_embeddings(batch))


def merge_decode_outputs(futures: list[Future]) -> Any:
    """Return one output with all steps' tokens, in the format that speculative decoding produces."""
    outputs = [future.result() for future in futures]
    token_ids = [list(itertools.chain(*ids)) for ids in zip(*(x.sampled_token_ids for x in outputs), strict=True)]
    arrays = [np.stack(steps, 1) for steps in zip(*(output.logprobs[:3] for output in outputs), strict=True)]
    offsets = list(range(0, len(token_ids) * len(outputs) + 1, len(outputs)))
    logprobs = type(outputs[0].logprobs)(*(array.reshape(-1, *array.shape[2:]) for array in arrays), offsets)
    return replace(outputs[0], sampled_token_ids=token_ids, logprobs=logprobs)


@contextmanager
def track_sleep_allocations(can_sleep: bool) -> Iterator[list[tuple]]:
    """Record the allocations that a sleep-enabled engine unmaps at start-up while PyTorch still owns them."""
    allocations: list[tuple] = []
    if not (can_sleep and torch.cuda.is_available()):
        yield allocations
        return
    allocator = importlib.import_module("vllm.device_allocator.cumem").CuMemAllocator.get_instance()
    find_allocation = allocator._python_free_callback

    def record_allocation(address: int) -> tuple:
        allocations.append(find_allocation(address))
        return allocations[-1]

    # vLLM 0.26 asserts that this allocator is empty at start-up, but a closed engine leaves allocations in it.
    with mock.patch.multiple(allocator, _python_free_callback=record_allocation, get_current_usage=lambda: 0):
        try:
            yield allocations
        except BaseException:
            remap_allocations(allocations)
            raise


def remap_allocations(allocations: list[tuple]) -> None:
    """Freeing an unmapped allocation fails, and leaks the allocations that would be freed after it."""
    with suppress(RuntimeError):  # the GPU may be full
        for allocation in allocations:
            cumem = sys.modules["vllm.device_allocator.cumem"]
            cumem.python_create_and_map(*allocation)
            cumem.CuMemAllocator.instance.python_malloc_callback(allocation)


def release_vllm_memory(llm: Any, unmapped_allocations: list[tuple]) -> None:
    """Shut down, and free the tensors, graphs and cuBLAS workspaces that vLLM's module-level references keep alive."""
    torch.cuda.empty_cache()
    if llm.llm_engine.is_sleeping():
        with suppress(RuntimeError):  # the GPU may be full
            llm.wake_up()
    remap_allocations(unmapped_allocations)
    importlib.import_module("vllm.compilation.cuda_graph").CUDAGraphWrapper.clear_all_graphs()
    if torch.cuda.is_available():
        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        tensors = [*runner.get_model().parameters(), *runner.get_model().buffers(), runner.kv_caches]
        for tensor in torch.utils._pytree.tree_leaves(tensors):
            if tensor.is_cuda:
                tensor.untyped_storage().resize_(0)
        torch._C._cuda_clearCublasWorkspaces()
    with preserve_default_process_group():
        llm.llm_engine.engine_core.shutdown()
    # vLLM 0.26 would capture the next engine's graphs in this engine's freed pool.
    type(importlib.import_module("vllm.platforms").current_platform)._global_graph_pool = None


@contextmanager
def preserve_default_process_group() -> Iterator[None]:
    """vLLM's shutdown destroys the default process group even if it did not create it."""
    destroy_process_group = dist.destroy_process_group
    with mock.patch.object(dist, "destroy_process_group", lambda group=None: group and destroy_process_group(group)):
        yield


def destroy_vllm_process_groups(keep_default_group: bool) -> None:
    """After a failed start, leftover groups would prevent any later engine in this process from starting."""
    with preserve_default_process_group():
        importlib.import_module("vllm.distributed").cleanup_dist_env_and_memory()
    if dist.is_initialized() and not keep_default_group:
        dist.destroy_process_group()


class TransformersGenerator(Generator):
    """A decoding loop on a separate copy of the model. Unlike `generate`, it seeds each sample separately."""

    MAX_BATCH_SIZE = 64

    def __init__(self, model: Model, processor: Processor) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.version = ""
        parameters = inspect.signature(model.forward).parameters
        self.cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
        self.prefetched_batches: dict[int, list[list[Sample]]] = {}

    def load(self, version: str, weights: Weights) -> Checksums:
        parameters = get_named_weights(self.model)
        missing_names = set(parameters)
        for name, tensor in weights:
            if name not in missing_names or parameters[name].shape != tensor.shape:
                raise RunError(f"The generator's model has no tensor {name} of shape {list(tensor.shape)}.")
            parameters[name].copy_(tensor)
            missing_names.remove(name)
        if missing_names:
            raise RunError(f"The generator received no value for {min(missing_names)}.")
        self.version = version
        return checksums(parameters.items())

    def start(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> None:
        """Generate immediately, which reproduces the staleness of prefetching but not its speed."""
        self.prefetched_batches[get_batch_key(prompts, sampling)] = self.sample(prompts, sampling, progress)

    def abort_requests(self) -> None:
        self.prefetched_batches.clear()

    reset_prefix_cache = abort_requests

    def sample(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> list[list[Sample]]:
        if prefetched := self.prefetched_batches.pop(get_batch_key(prompts, sampling), None):
            return prefetched
        if sampling.regex:
            raise RunError("vllm_structured_outputs_regex requires vLLM, and this generator uses transformers.")
        batch_size = 1 if any(prompt.images for prompt in prompts) else max(1, self.MAX_BATCH_SIZE // sampling.n)
        batches = [self.decode_batch(batch, sampling, progress) for batch in itertools.batched(prompts, batch_size)]
        return split_by_prompt(itertools.chain(*batches), sampling)

    def create_prefill_inputs(self, prompts: Sequence[Prompt]) -> Row:
        width = max(len(prompt.ids) for prompt in prompts)
        ids = torch.tensor([prompt.ids[:1] * (width - len(prompt.ids)) + prompt.ids for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt.ids)) + [1] * len(prompt.ids) for prompt in prompts])
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        if prompts[0].images:
            inputs = {"attention_mask": mask} | process_images(self.processor, prompts)
            if not inputs["input_ids"].equal(ids):
                raise RunError("The generator expands a prompt's images differently from the trainer.")
            inputs["position_ids"] = get_prompt_positions(self.model, inputs)[..., None, :]
        return move_inputs(inputs, self.model.device, self.model.dtype)

    @torch.no_grad()
    def decode_batch(self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress) -> list[Sample]:
        to_tensor = partial(torch.tensor, device=self.model.device)
        inputs = self.create_prefill_inputs(prompts)
        output = self.model(**inputs, use_cache=True, logits_to_keep=1)  # once per prompt, for all its samples
        cache = output[self.cache_name]
        ids = inputs["input_ids"]
        mask = inputs["attention_mask"]
        positions = inputs["position_ids"].view(-1, *ids.shape).amax((0, 2))

        samples = [Sample([], [], "length", self.version) for _ in range(len(prompts) * sampling.n)]
        rngs = [np.random.default_rng(prompt.seed) for prompt in prompts]
        uniforms = to_tensor(np.concatenate([rng.random((sampling.n, sampling.max_tokens)) for rng in rngs]))
        active = list(range(len(samples)))  # indices of the unfinished samples
        rows = to_tensor(active) // sampling.n  # each active sample's row in the last forward pass
        for step in range(sampling.max_tokens):
            logits = output.logits[rows, -1].float()
            tokens = sample_tokens(logits, ids[rows], uniforms[active, step], sampling)  # (batch, 1)
            logprobs = (logits / sampling.logprob_temperature).log_softmax(-1).gather(1, tokens)
            for index, token, logprob in zip(active, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
                self.append_token(samples[index], token, logprob, sampling)
            progress()
            continuing = [row for row, index in enumerate(active) if samples[index].finish != "stop"]
            if not continuing or step + 1 == sampling.max_tokens:
                break
            rows = rows[continuing]
            if len(rows) != len(output.logits) or step == 0:
                cache.reorder_cache(rows)
            ids = torch.cat([ids[rows], tokens[continuing]], 1)
            mask = F.pad(mask[rows], (0, 1), value=1)
            positions = positions[rows] + 1
            active = [active[row] for row in continuing]
            rows = to_tensor(range(len(active)))
            inputs = {"attention_mask": mask, "position_ids": positions[:, None], self.cache_name: cache}
            output = self.model(input_ids=ids[:, -1:], use_cache=True, **inputs)
        return samples

    def append_token(self, sample: Sample, token: int, logprob: float, sampling: Sampling) -> None:
        assert sample.logprobs is not None
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        if token in sampling.stop_ids:
            sample.finish = "stop"
        elif sampling.stop:  # a new match can only involve the last few tokens
            tail_length = 2 + max(len(stop.encode()) for stop in sampling.stop)
            tail = get_tokenizer(self.processor).decode(sample.ids[-tail_length:])
            sample.finish = "stop" if any(stop in tail for stop in sampling.stop) else "length"

    def close(self) -> None:
        del self.model


def sample_tokens(logits: Tensor, ids: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Filter in vLLM's order, then invert the CDF at each sample's uniform variate."""
    if sampling.repetition_penalty != 1:
        logits = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, logits)
    logits = logits / max(sampling.temperature, 1e-6)
    if sampling.min_p > 0:
        logits = transformers.MinPLogitsWarper(sampling.min_p)(ids, logits)
    if sampling.top_k > 0:
        logits = transformers.TopKLogitsWarper(sampling.top_k)(ids, logits)
    if sampling.top_p < 1:
        logits = transformers.TopPLogitsWarper(sampling.top_p)(ids, logits)
    cdf = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True).clamp(max=logits.shape[1] - 1)


# The wire format. server.py validates requests with these models, and docs/server.md describes the routes.

MAX_REQUEST_SAMPLES = 65536
TokenIds = Annotated[list[NonNegativeInt], Field(fail_fast=True)]
UploadName = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class WireModel(
    pydantic.BaseModel, extra="allow", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
):
    @pydantic.model_validator(mode="after")
    def _refuse_unknown_fields(self) -> WireModel:
        """extra="forbid" would build one error per unknown field. Empty ones are allowed, for TRL's clients."""
        for key, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f"Unknown field {key!r:.60}")
        return self


class WirePrompt(WireModel):
    ids: TokenIds
    seed: int = Field(default_factory=lambda: secrets.randbits(62), ge=0, lt=2**62)
    text: str = ""
    images: list[bytes] = Field(default=[], max_length=16, fail_fast=True)  # file contents, never a path or URL


class GenerateRequest(WireModel):
    prompts: list[str | WirePrompt] = Field(min_length=1, max_length=MAX_REQUEST_SAMPLES, fail_fast=True)
    version: str | None = None  # None accepts whichever weights are loaded
    wait: bool = True  # False only starts generation, and the same request with True collects it
    n: PositiveInt = 1
    max_tokens: PositiveInt = 16
    temperature: NonNegativeFloat = 1.0
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int | None = Field(0, ge=-1, lt=2**31)
    min_p: float | None = Field(0.0, ge=0, le=1)
    repetition_penalty: PositiveFloat = 1.0
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=64, fail_fast=True)
    stop_ids: TokenIds | None = Field(None, max_length=64)
    regex: str | None = Field(
        None, max_length=10000, validation_alias=pydantic.AliasChoices("regex", "guided_decoding_regex")
    )


class StreamedRequest(GenerateRequest):
    prompts: list[str | WirePrompt] = Field(min_length=1, max_length=1, fail_fast=True)
    id: str = Field(max_length=100)  # its samples' ids are f"{id}-{index}"
    replica: NonNegativeInt = 0


class PollRequest(WireModel):
    version: str
    new: list[StreamedRequest] = Field(max_length=MAX_REQUEST_SAMPLES, fail_fast=True)
    pending: list[str] = Field(max_length=MAX_REQUEST_SAMPLES, fail_fast=True)  # the server drops all other samples


class WeightsRequest(WireModel):
    upload: UploadName
    digest: str
    version: str = Field(min_length=1, max_length=200)
    base: str | None = None  # the version that the upload patches; None if it holds every value


class TensorHeader(WireModel):
    """One line of an upload. If `count` is below the size, one-byte index gaps precede the values."""

    name: str
    dtype: str = Field(pattern=r"^torch\.(b?float16|float(32|64)|u?int8|int(16|32|64)|bool)$")
    shape: list[int]
    count: PositiveInt


SAMPLE_COLUMNS = {"completion_ids": "ids", "logprobs": "logprobs", "finish_reasons": "finish", "versions": "version"}


def encode_samples(samples: list[Sample]) -> Row:
    return {key: [getattr(sample, name) for sample in samples] for key, name in SAMPLE_COLUMNS.items()}


def decode_samples(response: Row) -> list[Sample]:
    return [Sample(*values) for values in zip(*(response[key] for key in SAMPLE_COLUMNS), strict=True)]


def encode_request[T: GenerateRequest](
    request_class: type[T], prompts: list[Prompt], sampling: Sampling, **fields: Any
) -> T:
    wire_prompts = [WirePrompt.model_construct(ids=x.ids, seed=x.seed, text=x.text, images=x.images) for x in prompts]
    return request_class.model_construct(prompts=list(wire_prompts), **asdict(sampling), **fields)


def encode_tensor(name: str, tensor: Tensor, previous: Tensor | None) -> Iterator[Buffer]:
    """Yield a header, then all values or, if smaller, the index gaps and values that differ from `previous`."""
    parts = [view_as_integers(tensor).flatten()]
    if previous is not None:
        is_changed = parts[0] != view_as_integers(previous.to(tensor.device)).flatten()
        is_changed[::255] = True  # bounds each gap to one byte
        indices = is_changed.nonzero()[:, 0]
        if len(indices) * (1 + tensor.itemsize) < tensor.nbytes:
            parts = [indices.diff(prepend=indices[:1]).to(torch.uint8), parts[0][indices]]
    header = TensorHeader(name=name, dtype=str(tensor.dtype), shape=list(tensor.shape), count=len(parts[0]))
    yield header.model_dump_json().encode() + b"\n"
    for part in parts:
        yield part.view(torch.uint8).cpu().numpy().data


def describe_model(model_config: ModelConfig, processor: Processor, dtype: torch.dtype) -> Row:
    """Return what the trainer and the server must agree on. The trainer sends the weights themselves."""
    ignored = re.compile(r"^_|version|dtype|cache|architectures|token_id|drop|initializer|max_position|^output_|label")
    options = json.loads(model_config.get_text_config().to_json_string(use_diff=False))
    vocabulary = xxhash.xxh3_64_hexdigest(json.dumps(get_tokenizer(processor).get_vocab(), sort_keys=True).encode())
    description = {key: value for key, value in options.items() if not ignored.search(key)}
    return description | {"model_type": model_config.model_type, "vocabulary": vocabulary, "dtype": str(dtype)}


def get_api_key() -> str:
    """Return RLKIT_API_KEY, or else the contents of a private file that the first caller creates."""
    if key := os.environ.get("RLKIT_API_KEY", "").strip():
        if not re.fullmatch(r"[!-~]+", key):
            raise RunError("RLKIT_API_KEY must be printable ASCII with no spaces.")
        return key
    path = Path.home() / ".config/rlkit/api_key"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as staging_file, suppress(FileExistsError):
            Path(staging_file.name).write_text(secrets.token_urlsafe(32))
            os.link(staging_file.name, path)
    if path.stat().st_mode & 0o077 or not path.read_text().strip():
        raise RunError(f"{path} is empty or accessible to other users. Delete it to have a new API key created.")
    return path.read_text().strip()


class StaleServerError(RunError):
    """The server lacks the weights or the upload that a request needs: it restarted, or another trainer used it."""


class HttpResult(NamedTuple):
    status: int  # 0 if the connection failed
    body: Row
    error_message: str
    is_work_lost: bool  # the engine restarted, or the response was truncated


class HttpGenerator(Generator):
    """A client of server.py."""

    RETRIED_STATUSES = (0, 408, 429, 502, 503, 504)
    MAX_LOST_REQUESTS = 3
    MAX_INLINE_BYTES = 2**19  # many proxies refuse bodies over 1 MiB
    UPLOAD_BUFFER_BYTES = 2**23
    POLL_INTERVAL = 0.005

    def __init__(self, url: str, timeout: float, progress: Progress, allow_http: bool = False) -> None:
        self.url = url.rstrip("/")
        self.timeout = timeout
        self.progress = progress
        self.allow_http = allow_http
        self.session = requests.Session()
        self.uploader = ThreadPoolExecutor(1)
        self.max_upload_bytes = 2**24  # per request; halved when a proxy answers 413
        self.sent_bytes = 0
        self.lost_request_count = 0  # since samples last arrived
        self.accepted_ids: set[str] = set()  # streamed samples that the server has
        self.is_closed = False
        self.version = ""
        self.loaded_checksums: Checksums = {}
        self.weights: dict[str, Tensor] = {}  # as last sent: the base of a patch, and the source of a full upload
        self.weights_device = torch.device("cpu")

    def check_server(self, model_name: str, description: Row, prompt_length: int, completion_length: int) -> None:
        info = self.send_request("GET", "/info", "connecting")
        self.replica_count = info["replicas"]
        served = description | info["description"]
        if mismatched_keys := [key for key in description if served[key] != description[key]]:
            details = "; ".join(
                f"{key} is {served[key]} on the server and {description[key]} in the trainer"
                for key in mismatched_keys[:6]
            )
            is_dtype = mismatched_keys == ["dtype"]
            advice = "Match the server's --dtype and the trainer's bf16." if is_dtype else "Serve the same model."
            raise RunError(f"{self.url} serves {info['model']} and the trainer has {model_name}: {details}. {advice}")
        if prompt_length + completion_length > info["max_model_len"]:
            raise RunError(
                f"{self.url} has --max_model_len {info['max_model_len']}, but max_completion_length {completion_length}"
                f" and the longest prompt ({prompt_length} tokens) need {prompt_length + completion_length}."
            )

    def load(self, version: str, weights: Weights) -> Checksums:
        def encode_patch() -> Iterator[Buffer]:
            for name, tensor in weights:
                yield from encode_tensor(name, tensor, self.weights.get(name))
                self.weights[name] = tensor.to(self.weights_device, copy=True)

        base_version = self.version or None
        self.version = version
        self.sent_bytes = 0
        try:
            self.loaded_checksums = self.commit_weights(encode_patch(), base_version)
        except StaleServerError:
            self.loaded_checksums = self.resend_weights()
        return self.loaded_checksums

    def commit_weights(self, stream: Iterable[Buffer], base_version: str | None) -> Checksums:
        request = WeightsRequest(
            **self.upload_stream(stream, "sending weights"), version=self.version, base=base_version
        )
        return self.send_request("POST", "/weights", "loading weights", json=request.model_dump())["checksums"]

    def resend_weights(self) -> Checksums:
        for _ in range(3):
            log_message(f"{self.url} does not have this run's weights. Sending all of them.")
            parts = (part for name, tensor in self.weights.items() for part in encode_tensor(name, tensor, None))
            try:
                return self.commit_weights(parts, None)
            except StaleServerError as error:
                last_error = error
        raise RunError(f"Three uploads of the weights failed: {last_error}")

    def start(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> None:
        self.post_prompts(
            "/generate", encode_request(GenerateRequest, prompts, sampling, version=self.version, wait=False)
        )

    def sample(self, prompts: list[Prompt], sampling: Sampling, progress: Progress) -> list[list[Sample]]:
        if not prompts:
            return []
        response = self.post_prompts(
            "/generate", encode_request(GenerateRequest, prompts, sampling, version=self.version)
        )
        self.lost_request_count = 0
        return split_by_prompt(decode_samples(response), sampling)

    def poll(self, requests: dict[str, SampleRequest], progress: Progress) -> dict[str, Sample]:
        """Send the requests that the server does not have. It keeps a finished sample until `pending` omits it."""
        unsent = {key.rpartition("-")[0]: x for key, x in requests.items() if key not in self.accepted_ids}
        new_requests = [
            encode_request(StreamedRequest, [x.prompt], x.sampling, id=key, replica=x.replica)
            for key, x in unsent.items()
        ]
        response = self.post_prompts(
            "/poll", PollRequest.model_construct(version=self.version, new=new_requests, pending=[*requests])
        )
        self.accepted_ids = set(response["accepted"])
        if response["finished"]:
            self.lost_request_count = 0
        else:
            time.sleep(self.POLL_INTERVAL)
        return dict(zip(response["finished"], decode_samples(response), strict=True))

    def post_prompts(self, route: str, request: WireModel) -> Row:
        """Send a request that depends on the weights, and restore them if the server lost them."""
        body = request.model_dump_json().encode()
        for _ in range(20):
            try:
                if len(body) <= self.MAX_INLINE_BYTES:
                    return self.send_request("POST", route, "generating", data=body)
                return self.send_request(
                    "POST", route, "generating", params=self.upload_stream([body], "sending prompts")
                )
            except StaleServerError:
                if self.resend_weights() != self.loaded_checksums:
                    raise RunError(f"{self.url} returned different checksums for the same weights.") from None
        raise RunError(f"{self.url} lost this run's weights 20 times in one step. Are other trainers using it?")

    def upload_stream(self, stream: Iterable[Buffer], phase_name: str) -> Row:
        """Send `stream` while it is being produced. Return the name and digest that identify it to the server."""
        name = secrets.token_hex(16)
        digest = xxhash.xxh3_64()
        offset = 0
        buffer = bytearray()
        futures = []
        for part in itertools.chain(stream, [None]):
            buffer += part or b""
            if part is None or len(buffer) >= self.UPLOAD_BUFFER_BYTES:
                digest.update(buffer)
                futures.append(self.uploader.submit(self.put_bytes, name, offset, buffer, phase_name))
                offset += len(buffer)
                buffer = bytearray()
            while len(futures) > (0 if part is None else 2):
                futures.pop(0).result()
        self.sent_bytes += offset
        return {"upload": name, "digest": digest.hexdigest()}

    def put_bytes(self, name: str, offset: int, data: bytearray, phase_name: str) -> None:
        remaining = memoryview(data)
        while remaining:
            chunk = bytes(remaining[: self.max_upload_bytes])
            if self.send_request("PUT", f"/uploads/{name}", phase_name, params={"offset": offset}, data=chunk):
                offset += len(chunk)
                remaining = remaining[len(chunk) :]

    def send_request(self, method: str, route: str, phase_name: str, **request: object) -> Row:
        """Retry until the server answers, or shows no progress for `timeout` seconds."""
        deadline = time.monotonic() + self.timeout
        error_message = ""

        def extend_deadline() -> None:
            nonlocal deadline
            deadline = time.monotonic() + self.timeout
            self.progress()

        while time.monotonic() < deadline and not self.is_closed:
            self.progress()  # this loop enforces its own deadline
            result = self.attempt_request(method, route, request, deadline - time.monotonic(), extend_deadline)
            if result.status == 200 and result.body:
                return result.body
            if result.status == 409:
                raise StaleServerError(result.error_message)
            if result.status == 413 and method == "PUT" and self.max_upload_bytes > 2**16:
                self.max_upload_bytes //= 2
                return {}
            self.lost_request_count += result.is_work_lost
            if result.body.get("restarted"):
                extend_deadline()
            if result.status not in self.RETRIED_STATUSES or self.lost_request_count > self.MAX_LOST_REQUESTS:
                advice = " Redirects are not followed: give the final URL." if 300 <= result.status < 400 else ""
                raise RunError(f"{self.url} failed while {phase_name}: {result.error_message}{advice}")
            if result.error_message != error_message:
                error_message = result.error_message
                log_message(f"Waiting up to {self.timeout:g} s for {self.url} while {phase_name}: {error_message}")
            time.sleep(min(0.5, self.timeout / 10))
        raise RunError(
            f"Timed out waiting for {self.url} after {self.timeout:g} s (vllm_server_timeout) while {phase_name}:"
            f" {error_message}"
        )

    def attempt_request(self, method: str, route: str, request: Row, timeout: float, progress: Progress) -> HttpResult:
        def authorize(prepared: requests.PreparedRequest) -> requests.PreparedRequest:
            prepared.headers["Authorization"] = f"Bearer {get_api_key()}"
            return prepared

        content = bytearray()
        timeout = max(timeout, 0.01)
        options: Row = {"auth": authorize, "timeout": (min(timeout, 10), timeout), "allow_redirects": False, **request}
        try:
            if self.check_address_is_private():
                options["proxies"] = {"http": "", "https": "", "all": ""}  # keeps the API key away from HTTP_PROXY
            with self.session.request(method, self.url + route, stream=True, **options) as response:
                for chunk in response.iter_content(None):  # spaces while the engine makes progress, then JSON
                    content += chunk
                    if response.ok:
                        progress()
            body = json.loads(content) if "json" in response.headers.get("content-type", "") else {}
        except (OSError, json.JSONDecodeError) as error:
            if isinstance(error, requests.exceptions.SSLError) and re.search("CERTIFICATE|WRONG_VERSION", str(error)):
                raise RunError(f"TLS failed at {self.url}: {error}. REQUESTS_CA_BUNDLE names a CA file.") from None
            return HttpResult(0, {}, describe_network_error(error), is_work_lost=bool(content))
        status = body.get("status", response.status_code) if "error" in body else response.status_code
        error_text = body.get("error") or content[:200].decode(errors="replace").strip()
        return HttpResult(status, body, f"HTTP {status}: {error_text}", is_work_lost=bool(body.get("restarted")))

    def check_address_is_private(self) -> bool:
        """Return whether the server has only private addresses. Raise if the API key must not be sent to it."""
        url = urlsplit(self.url)
        addresses = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(url.hostname, 0)]
        if all(address.is_private and not (address.is_link_local and address.version == 4) for address in addresses):
            return True
        if not os.environ.get("RLKIT_API_KEY", "").strip():
            raise RunError(f"{self.url} is not a private address. Set RLKIT_API_KEY on both sides to use it.")
        if url.scheme != "https" and not self.allow_http:
            raise RunError(
                f"{self.url} is not a private address, so RLKIT_API_KEY would be sent unencrypted over a public"
                " network. Use https, or set vllm_server_allow_http: true."
            )
        return False

    def get_metrics(self) -> Metrics:
        return {"sync_bytes": self.sent_bytes}

    def close(self) -> None:
        self.is_closed = True
        self.uploader.shutdown(wait=False)
        self.session.close()
        self.weights.clear()


def describe_network_error(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ConnectionRefusedError):
        return "connection refused. Is server.py running, with --host 0.0.0.0 if it is on another machine?"
    if isinstance(error, TimeoutError):
        return "no response. The server is unresponsive, or a firewall drops the traffic."
    return f"the connection failed or the response was truncated ({error})."


# 10. Weight sync ######################################################################################################


def view_as_integers(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def sum_bits(tensor: Tensor) -> Tensor:
    """Sum the bit patterns in chunks, because `sum` makes an int32 copy of its input."""
    first, *others = [chunk.sum(dtype=torch.int32) for chunk in view_as_integers(tensor).flatten().split(2**25)]
    return sum(others, first)


def sum_by_layer(sums: Iterable[tuple[str, int]]) -> Checksums:
    """The key strings are hashed into checkpoints, and must not change."""
    totals: Checksums = {}
    for name, value in sums:
        match = re.search(r"\.(\d+)\.", name)
        key = f"layer {match[1]}" if match else "the embeddings and head"
        totals[key] = (totals.get(key, 0) + value) % 2**32
    return totals


def checksums(weights: Weights) -> Checksums:
    """Sum each layer's bit patterns. The result is invariant to renaming, fusing, transposing and zero-padding."""
    return sum_by_layer((name, int(sum_bits(tensor))) for name, tensor in weights)


def round_stochastically(values: Tensor, seed: int) -> Tensor:
    """Round fp32 to bf16 without bias. Round-to-nearest discards LoRA deltas below half an ulp of the base weight.

    The noise is the same at every sync, so that few values change between syncs.
    """
    rng = torch.Generator(values.device).manual_seed(seed)
    noise = torch.randint(2**16, values.shape, generator=rng, dtype=torch.int32, device=values.device)
    return ((view_as_integers(values) + noise) >> 16).to(torch.int16).view(torch.bfloat16)


class WeightSync:
    """Owns the current weight version, the versions that max_staleness allows, and the previous checksums."""

    def __init__(self, policy: Policy, generator: Generator, config: Config, watchdog: Watchdog) -> None:
        self.policy = policy
        self.generator = generator
        self.watchdog = watchdog
        self.max_staleness = config.max_staleness
        self.is_interruptible = config.vllm_tensor_parallel_size == 1 and not policy.is_sharded  # no collectives
        self.is_outdated = True
        self.version = ""
        self.recent_versions: list[str] = []  # newest first
        self.sent_checksums: Checksums = {}
        self.loaded_checksums: Checksums = {}

    def mark_outdated(self) -> None:
        self.is_outdated = True

    def sync_if_outdated(self, step: int) -> None:
        if self.is_outdated:
            with self.watchdog.track_phase("sync", "weight sync"):
                self.watchdog.run_on_all_ranks(partial(self.sync_weights, step), self.is_interruptible)

    def sync_weights(self, step: int) -> None:
        version = f"step-{step}-{secrets.token_hex(8)}"
        sums = {}

        def iterate_weights() -> Weights:
            for name, tensor in self.policy.iterate_generator_weights():
                sums[name] = sum_bits(tensor)
                yield name, tensor

        weights = iterate_weights()
        try:
            loaded = self.generator.load(version, weights)
        finally:
            for _ in weights:  # gathering shards is a collective, so a rank whose generator failed must finish it
                pass
        sent = sum_by_layer(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
        self.verify_checksums(sent, loaded, step)
        self.sent_checksums = sent
        self.loaded_checksums = dict(loaded)
        self.version = version
        self.recent_versions = [version, *self.recent_versions[: self.max_staleness]]
        self.is_outdated = False

    def verify_checksums(self, sent: Checksums, loaded: Checksums, step: int) -> None:
        """The log-prob check cannot replace this one: one missed update is smaller than bf16 noise."""
        if not isinstance(loaded, dict) or sent.keys() - loaded.keys():
            raise RunError(
                f"generator.load returned {loaded!r:.60}, expected rlkit.checksums of all the weights that the"
                f" generator now has, with {len(sent)} keys such as '{max(sent)}'."
            )
        mismatched_keys = [key for key in sent if loaded[key] != sent[key]]
        if not self.sent_checksums and 0 < len(mismatched_keys) < len(sent):
            log_message(
                f"Checksums differ for {len(mismatched_keys)} of {len(sent)} layer groups ({mismatched_keys[:3]})."
                " Assuming that the engine repacks them; later syncs verify only that they change."
            )
            return
        for key in mismatched_keys:
            is_repacked = self.loaded_checksums.get(key) != self.sent_checksums.get(key)
            if is_repacked and (loaded[key] == self.loaded_checksums[key]) == (sent[key] == self.sent_checksums[key]):
                continue
            raise RunError(
                f"Weight sync failed after step {step}: the checksum of {key} is {loaded[key]}, expected {sent[key]}."
                " Check the generator's load method."
            )

    def accept_sample(self, sample: Sample, sampling: Sampling, max_staleness: int) -> int:
        """Validate a sample from the generator, and return its staleness in steps."""
        if sample.version not in self.recent_versions[: max_staleness + 1]:
            raise RunError(f"The generator sampled from weight version '{sample.version}', expected '{self.version}'.")
        if not sample.ids or len(sample.ids) != len(sample.logprobs or ()) or sample.finish not in ("stop", "length"):
            raise RunError(f"generator.sample returned a sample that is empty, unfinished or lacks log-probs: {sample}")
        if sampling.regex:  # constrained decoding shifts the log-probs
            sample.logprobs = None
        return self.recent_versions.index(sample.version)


# 11. Data #############################################################################################################

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
IMAGE_COLUMNS = ("images", "image")
TOKENIZER_CHUNK_CHARACTERS = 2**16


class DatasetSplit(NamedTuple):
    label: str  # for messages
    rows: list[Row]
    sources: list[tuple[str, range]]  # each file or named split, and the indices taken from it


def import_function(reference: str) -> Callable:
    source, _, name = reference.rpartition(":")
    if not source:
        raise RunError(f"'{reference}' must have the form file.py:name or module:name.")
    try:
        if source.endswith(".py"):
            module = import_file(Path(source).expanduser().resolve())
        else:
            add_import_path(Path.cwd())
            module = importlib.import_module(source)
        function = getattr(module, name, None)
    except ImportError as error:
        raise RunError(f"Cannot import {source}: {error}") from None
    except SystemExit as error:
        raise RunError(f"Importing {source} raised {error!r}.") from error
    if not callable(function):
        raise RunError(f"{source} has no function '{name}'.{format_suggestion(name, dir(module))}")
    return function


def add_import_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def import_file(path: Path) -> object:
    """Import a file once, under a name that worker processes can import too. Reload it if it was edited since."""
    if not path.is_file():
        raise RunError(f"The file {path} does not exist.")
    add_import_path(path.parent)  # as `python file.py` does, so that it can import its siblings
    modules = [module for module in list(sys.modules.values()) if inspect.ismodule(module)]
    module = next((x for x in modules if inspect.getattr_static(x, "__file__", None) == str(path)), None)
    if module is None:
        module = importlib.import_module(find_module_name(path))
    elif vars(module).get("_rlkit_mtime", path.stat().st_mtime_ns) != path.stat().st_mtime_ns and module.__spec__:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # `reload` may use bytecode from the same second
    vars(module)["_rlkit_mtime"] = path.stat().st_mtime_ns
    return module


def find_module_name(path: Path) -> str:
    """Qualify the file's name with parent directories until it resolves to this file and not to another module."""
    for root in path.parents:
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        add_import_path(root)
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and Path(spec.origin).resolve() == path:
                return name
    raise RunError(f"{path} has no importable module name. Rename it, with no dot before .py.")


def read_csv(path: Path, prompt_column: str) -> list[Row]:
    """Cells stay strings. The header is the first line that has the prompt column, which also gives the delimiter."""
    csv.field_size_limit(2**30)
    lines = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="").readlines()
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for header_index, delimiter in itertools.product(range(min(20, len(lines))), delimiters):
        cells = next(csv.reader([lines[header_index]], delimiter=delimiter, skipinitialspace=True), [])
        header = [cell.strip() for cell in cells]
        if prompt_column.lower() in map(str.lower, header):
            break
    else:
        start = "".join(lines[:20])[:80]
        raise RunError(f"{path} has no column '{prompt_column}'; it starts with {start!r}. Set dataset_prompt_column.")
    names = [name.lower() for name in header if name]
    if len(set(names)) < len(names):
        raise RunError(f"{path} names a column twice: {header}.")
    has_spaces = f"{delimiter} " in lines[header_index]
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=has_spaces, strict=True)
    rows = {}  # by line number
    line_index = header_index + 1
    try:
        for cells in reader:
            record_lines = lines[line_index : header_index + 1 + reader.line_num]
            if "".join(cells).strip():
                check_csv_record(cells, header, record_lines, delimiter)
                pairs = zip(header, cells, strict=False)
                rows[line_index + 1] = {name: cell.replace("\r\n", "\n") for name, cell in pairs if name}
            line_index += len(record_lines)
    except csv.Error as error:
        raise RunError(f"{path}, line {line_index + 1}: {error}. Check the quotes.") from None
    for line_number, row in list(rows.items())[-1:]:
        first_cell = next(filter(None, map(str.strip, row.values())), "")
        if re.fullmatch(r"((grand |sub-?)?totals?|sum|average) ?:?", first_cell, re.IGNORECASE):
            raise RunError(f"{path}, line {line_number}: '{first_cell}' looks like a summary row. Delete or move it.")
    return list(rows.values())


def check_csv_record(cells: list[str], header: list[str], record_lines: list[str], delimiter: str) -> None:
    if len(cells) < len(header) or any(cells[len(header) :]) or [cell.strip() for cell in cells] == header:
        raise csv.Error(f"expected {len(header)} values under {header}, found {cells!r:.200}")
    # Many tools write tab-separated files without quoting, so a leading quote may be part of the text.
    tab_counts = [line.count("\t") for line in record_lines if line.strip()]
    if delimiter == "\t" and len(tab_counts) > 1 and set(tab_counts) == {len(header) - 1} != {0}:
        raise csv.Error(f"a quoted cell spans {len(record_lines)} lines that each look like a complete row")


def read_file(path: Path, prompt_column: str) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix not in DATA_SUFFIXES:
        raise RunError(f"{path} is not one of {', '.join(DATA_SUFFIXES)}.")
    try:
        if suffix in (".csv", ".tsv"):
            return read_csv(path, prompt_column)
        if suffix == ".parquet":
            rows = importlib.import_module("pyarrow.parquet").read_table(path).to_pylist()
            return [remove_arrow_padding(row, prompt_column) for row in rows]
        text = path.read_text(encoding="utf-8-sig")
        decoder = json.JSONDecoder()
        rows = []
        offset = 0
        while match := re.compile(r"\S").search(text, offset):  # one array, or one object per line
            value, offset = decoder.raw_decode(text, match.start())
            rows += value if isinstance(value, list) else [value]
        return rows
    except ValueError as error:
        expected_format = "UTF-8" if isinstance(error, UnicodeError) else suffix[1:]
        raise RunError(f"{path} is not valid {expected_format}: {error}") from None


def remove_arrow_padding(row: Row, prompt_column: str) -> Row:
    """Arrow gives every struct the fields of all rows, as nulls, which a chat template would render."""

    def drop_nulls(value: object) -> object:
        if isinstance(value, dict):
            return {key: drop_nulls(item) for key, item in value.items() if item is not None}
        return [drop_nulls(item) for item in value] if isinstance(value, list) else value

    columns = (prompt_column.lower(), *TEMPLATE_COLUMNS)
    return {key: drop_nulls(value) if key.lower() in columns else value for key, value in row.items()}


def list_rows(table: Iterable[Row], prompt_column: str) -> list[Row]:
    is_arrow = hasattr(table, "features")  # a datasets.Dataset
    return [remove_arrow_padding(row, prompt_column) for row in table] if is_arrow else list(table)


def open_tables(name: str, split: str, config: Config) -> dict[str, Any]:
    """Return the lists or datasets that make up an unsliced split, each under a name that identifies its source."""
    path = Path(name).expanduser()
    is_saved_dataset = (path / "dataset_dict.json").exists() or (path / "dataset_info.json").exists()
    files = [path] if path.is_file() else []
    if path.is_dir() and not is_saved_dataset:
        pattern = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
        files = [x for x in sorted(path.iterdir()) if x.suffix.lower() in DATA_SUFFIXES and pattern.search(x.stem)]
    if files:
        return {str(file.resolve()): read_file(file, config.dataset_prompt_column) for file in files}
    if not path.exists() and ":" in name:
        return {f"{name}({split!r})": list_rows(import_function(name)(split), config.dataset_prompt_column)}
    if not path.exists() and (path.suffix.lower() in DATA_SUFFIXES or name.startswith((".", "/", "~"))):
        raise RunError(f"The file or directory {name} does not exist.")
    import datasets

    source = str(path.resolve()) if path.exists() else name
    try:
        if not is_saved_dataset:
            return {f"{source} ({split})": datasets.load_dataset(source, config.dataset_config, split=split)}
        dataset = datasets.load_from_disk(source)
        return {f"{source} ({split})": dataset[split]} if isinstance(dataset, dict) else {source: dataset}
    except Exception as error:
        kind = "a directory" if path.exists() else "not a local path"
        raise RunError(f"{name} is {kind}, and its '{split}' split did not load: {error!r:.300}") from None


def read_split(role: str, name: str, split: str, config: Config) -> DatasetSplit:
    """`split` has the syntax of `datasets`, such as train[:80%] or train+test."""
    rows: list[Row] = []
    sources = []
    for part in map(str.strip, split.split("+")):
        split_name, has_slice, bounds = part.partition("[")
        tables = open_tables(name, split_name, config)
        start = 0
        stop = sum(map(len, tables.values()))
        if has_slice:
            try:
                instruction = importlib.import_module("datasets").ReadInstruction.from_spec(f"split[{bounds}")
                (absolute,) = instruction.to_absolute({"split": stop})
            except ValueError as error:
                raise RunError(f"The split '{split}' is invalid: {error}") from None
            start = absolute.from_
            stop = absolute.to
        for source, table in tables.items():
            indices = range(len(table))[max(0, start) : max(0, stop)]
            selected = table[indices.start : indices.stop] if isinstance(table, list) else table.select(indices)
            rows += list_rows(selected, config.dataset_prompt_column)
            sources.append((source, indices))
            start -= len(table)
            stop -= len(table)
    return DatasetSplit(f"the {role} data ({name})", rows, sources)


def load_splits(
    config: Config, inputs: RunInputs, reward_columns: RewardColumns, may_have_extras: bool
) -> list[DatasetSplit]:
    """Return the validated training split and, if evaluation is enabled, the evaluation split."""
    specifications = [("training", inputs.train_dataset, config.dataset_name, config.dataset_train_split)]
    if config.eval_strategy != "no":
        name = config.eval_dataset_name or config.dataset_name
        is_default_split = not config.eval_dataset_name and config.dataset_test_split == "test"
        if name and is_default_split and Path(name).expanduser().is_file():
            name = None  # one file has no test split
        specifications.append(("evaluation", inputs.eval_dataset, name, config.dataset_test_split))
    elif inputs.eval_dataset is not None or config.eval_dataset_name or config.eval_steps:
        log_message("eval_strategy is no, so nothing will be evaluated.")
    splits = []
    for role, rows, name, split_name in specifications:
        if (
            role == "training"
            and config.max_steps == 0
            and config.eval_strategy != "no"
            and rows is None
            and not (name and config.resume_from_checkpoint)
        ):
            splits.append(DatasetSplit("no data", [], []))  # only a resume needs it, to compare fingerprints
            continue
        if rows is not None:
            split = DatasetSplit(f"the {role} data", list_rows(rows, config.dataset_prompt_column), [])
        elif name:
            split = read_split(role, name, split_name, config)
        else:
            advice = "dataset_name" if role == "training" else "eval_dataset_name, sliced splits, or eval_strategy: no"
            raise RunError(f"There is no {role} data. Set {advice}.")
        origin = ", ".join(source for source, indices in split.sources if indices) or "the argument of train"
        log_message(f"{role.capitalize()} data: {len(split.rows)} rows from {origin}.")
        columns = reward_columns
        if may_have_extras:  # a column that no row has may come from `Sample.extras`
            names = {str(key).strip().lower() for row in split.rows if isinstance(row, dict) for key in row}
            columns = {key: user for key, user in reward_columns.items() if key.lower() in names}
        splits.append(split._replace(rows=validate_rows(split.rows, split.label, config, columns)))
    if len(splits) == 2:
        check_splits_are_disjoint(splits[0], splits[1], config)
    return splits


def check_splits_are_disjoint(train: DatasetSplit, evaluation: DatasetSplit, config: Config) -> None:
    """Sharing is allowed only if the options name exactly the training rows."""
    is_explicit = config.eval_dataset_name or config.dataset_test_split == config.dataset_train_split
    if not (train.sources and evaluation.sources) or is_explicit and train.sources == evaluation.sources:
        return
    advice = "Use disjoint splits, such as train[:80%] and train[80%:], or give both the same dataset and split name."
    for (source, indices), (other_source, others) in itertools.product(train.sources, evaluation.sources):
        shared_count = min(indices.stop, others.stop) - max(indices.start, others.start)
        if source == other_source and shared_count > 0:
            raise RunError(f"The training and evaluation splits share {shared_count} rows of {source}. {advice}")
    if is_explicit:
        return
    prompts = {str(row["prompt"]) for row in evaluation.rows}
    candidates = [row for row in train.rows if str(row["prompt"]) in prompts]
    shared_rows = (
        set(map(serialize_value, candidates)) & set(map(serialize_value, evaluation.rows)) if candidates else ()
    )
    for rows in (evaluation.rows, train.rows):  # for example, from a function that ignores its argument
        if shared_rows and all(serialize_value(row) in shared_rows for row in rows):
            raise RunError(f"The training and evaluation splits of {config.dataset_name} have the same rows. {advice}")


def validate_rows(rows: list[Row], label: str, config: Config, reward_columns: RewardColumns) -> list[Row]:
    """Check every row, spell its columns as the reward functions do, and store the text or chat under "prompt"."""
    required = {key: user for key, user in reward_columns.items() if user}
    required[config.dataset_prompt_column] = "dataset_prompt_column"
    spellings = {key.lower(): key for key in [*IMAGE_COLUMNS, *TEMPLATE_COLUMNS, *reward_columns, *required]}
    validated = []
    for number, original in enumerate(rows, 1):
        if not isinstance(original, dict):
            raise RunError(f"Row {number} of {label} is {original!r:.60}, expected an object with columns.")
        row = {}
        for key, value in original.items():
            spelling = spellings.get(str(key).strip().lower(), key)
            row[key if spelling in original else spelling] = value
        for key in sorted(required.keys() - row.keys()):
            raise RunError(
                f"Row {number} of {label} has no column '{key}', which {required[key]} requires. It has {[*original]}."
            )
        try:
            validated.append(row | {"prompt": create_prompt_value(row, config)})
        except ValueError as error:
            raise RunError(f"Row {number} of {label} cannot be used: {error}") from None
    if not validated:
        raise RunError(f"There are no rows in {label}.")
    return validated


def create_prompt_value(row: Row, config: Config) -> Text:
    prompt = row[config.dataset_prompt_column]
    if isinstance(prompt, str) and prompt.strip():
        if config.system_prompt is None and not list_image_sources(row):
            return prompt
        prompt = [{"role": "user", "content": prompt}]
    elif not (isinstance(prompt, list) and prompt and all(isinstance(x, dict) and x.get("role") for x in prompt)):
        raise ValueError(f"a prompt is text or messages with a role and content, not {prompt!r:.60}")
    if prompt[-1]["role"] == "assistant" and "prompt" not in config.dataset_prompt_column.lower():
        raise ValueError(
            f"the chat in '{config.dataset_prompt_column}' ends with the assistant's answer, which would become part"
            " of the prompt. Remove that message, or name the column 'prompt' to use it as a prefill"
        )
    if config.system_prompt and prompt[0]["role"] != "system":
        return [{"role": "system", "content": config.system_prompt}, *prompt]
    return prompt


def list_image_sources(row: Row) -> list:
    """Return the row's images. `image` is used only if `images` is empty, since datasets often repeat it there."""
    images = row.get("images") or row.get("image") or []
    return list(images) if isinstance(images, (list, tuple)) else [images]


def read_image_bytes(image: Any) -> bytes:
    if isinstance(image, dict):  # the storage format of datasets, or an image_url part
        image = image.get("bytes") or image.get("path") or image["url"]
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        convert_to_rgba(image).save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(image, bytes):
        return image
    if re.match(r"data:|file:///", str(image)):
        with urlopen(image) as file:
            return file.read()
    if re.match(r"\w+://", str(image)):
        raise ValueError(f"remote image URLs are not fetched. Download {image!s:.80} and give its path")
    return Path(image).expanduser().read_bytes()


def convert_to_rgba(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, and scale 16-bit values, which `convert` would clip."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        is_16_bit = image.mode.startswith("I;16") or values.max() > 255
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError(f"an image has mode {image.mode}, whose value range is unknown. Convert it to 8 bits")
        image = Image.fromarray((values / (257 if is_16_bit else 1)).round().astype(np.uint8))
    return image.convert("RGBA")


def decode_image(data: bytes) -> Image.Image:
    """Decode identically for the trainer and every generator: upright RGB, with transparency on white."""
    image = convert_to_rgba(Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def process_images(processor: Processor, prompts: Sequence[Prompt]) -> Row:
    """Return the processor's outputs for the concatenation of `prompts`, as a batch of one."""
    images = [decode_image(data) for prompt in prompts for data in prompt.images]
    text = "".join(prompt.text for prompt in prompts)
    return dict(processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))


def get_message_text(message: Row) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def parse_json_cell(value: object) -> Any:
    return json.loads(value) if isinstance(value, str) and value.strip() else value


def normalize_content(content: Any, has_column_images: bool) -> list[Row]:
    """Return text and image parts. An image part's "image" is its source, or None to take it from the column."""
    parts: list[Row] = []
    for part in content if isinstance(content, (list, tuple)) else [content]:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type in ("image", "image_url"):
            source = part.get("image") or part.get("image_url") or part.get("url") or part.get("path")
            parts.append({"type": "image", "image": source})
        elif part_type == "text" and isinstance(part.get("text"), str):
            first, *others = part["text"].split("<image>") if has_column_images else [part["text"]]
            parts.append({"type": "text", "text": first})
            for text in others:
                parts += [{"type": "image", "image": None}, {"type": "text", "text": text}]
        else:
            raise ValueError(f"message content is a string or a list of text and image parts, not {part!r:.60}")
    return parts


def normalize_messages(messages: list[Row], column_images: list, keep_parts: bool) -> tuple[list[Row], list[bytes]]:
    """Return the messages in the form that chat templates expect, and their images in order of appearance."""
    normalized = []
    for original in messages:
        message = {key: value for key, value in original.items() if value is not None}
        if message.get("tool_calls"):
            message["tool_calls"] = copy.deepcopy(parse_json_cell(message["tool_calls"]))
            for function in (call.get("function", call) for call in message["tool_calls"]):
                function["arguments"] = parse_json_cell(function.get("arguments")) or {}
            message.setdefault("content", "")
        else:
            message.pop("tool_calls", None)  # some templates test for the key
        normalized.append(message | {"content": normalize_content(message.get("content"), bool(column_images))})

    def list_image_parts() -> list[Row]:
        return [part for message in normalized for part in message["content"] if part["type"] == "image"]

    placeholder_count = sum(part["image"] is None for part in list_image_parts())
    if column_images and not placeholder_count:
        user_message = normalized[[message["role"] for message in normalized].index("user")]
        user_message["content"][:0] = [{"type": "image", "image": None} for _ in column_images]
    elif placeholder_count != len(column_images):
        raise ValueError(f"it has {placeholder_count} image placeholders and {len(column_images)} images")
    remaining_images = iter(column_images)
    images = [read_image_bytes(part.pop("image") or next(remaining_images)) for part in list_image_parts()]
    if not keep_parts:
        if images:
            raise ValueError("it has an image, and the model accepts only text")
        normalized = [message | {"content": get_message_text(message)} for message in normalized]
    return normalized, images


def render_prompt(row: Row, processor: Processor, template_options: Row) -> Prompt:
    """Return the row's text and images, without ids."""
    tools = parse_json_cell(row.get("tools"))
    row_options = parse_json_cell(row.get("chat_template_kwargs"))
    if isinstance(row["prompt"], str):
        if tools or row_options:
            raise ValueError("tools and chat_template_kwargs apply only to chats. Give messages, or set system_prompt")
        return Prompt([], text=row["prompt"], row=row)
    is_vision = processor is not get_tokenizer(processor)
    messages, images = normalize_messages(row["prompt"], list_image_sources(row), keep_parts=is_vision)
    if not processor.chat_template:
        raise ValueError("it is a chat, and the model has no chat template. Give text, and no system_prompt")
    if "tool_calls" in messages[-1]:
        raise ValueError("it ends with a tool call. Add the tool's result, or remove the call")
    options = template_options | (row_options or {}) | ({"tools": tools} if tools else {})
    apply_template = partial(processor.apply_chat_template, tokenize=False, **options)
    prefill = get_message_text(messages[-1]) if messages[-1]["role"] == "assistant" else None
    if prefill is None:
        text = apply_template(messages, add_generation_prompt=True)
    elif prefill.lstrip().startswith("<think>") and "</think>" not in prefill:
        # Reasoning templates would put an empty block before an unclosed one.
        text = apply_template(messages[:-1], add_generation_prompt=True)
        text = re.sub(r"<think>\s*(</think>)?\s*\Z", "", text) + prefill.lstrip()
    else:
        text = apply_template(messages, continue_final_message=True)
    check_rendered_prompt(text, messages, options.get("tools") or [])
    image_tokens = [getattr(processor, name) for name in ("image_token", "boi_token") if hasattr(processor, name)]
    if images and image_tokens and len(images) not in [text.count(str(token)) for token in image_tokens]:
        raise ValueError(f"the chat template did not render one placeholder for each of its {len(images)} images")
    return Prompt([], images=images, text=text, row=row)


def check_rendered_prompt(text: str, messages: list[Row], tools: list) -> None:
    """Chat templates silently skip roles and fields that they do not support."""
    expected = []  # (description, text)
    for number, message in enumerate(messages, 1):
        description = f"message {number} (role '{message['role']}')"
        if message["role"] not in ("system", "developer", "user", "assistant", "tool", "ipython"):
            expected.append((description, message["role"]))
        content = message["content"]
        for part in [content] if isinstance(content, str) else [part.get("text", "") for part in content]:
            if message["role"] == "assistant":  # templates may drop earlier reasoning
                part = re.split(r"</think>|\[/THINK\]|<channel\|>", part)[-1]
            expected += [(description, piece) for piece in re.split(r"/no_think|/think\b|/system_override", part)]
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            for value in (function["name"], *function["arguments"].values()):
                if isinstance(value, str) and re.fullmatch(r"[\w .-]+", value, re.ASCII):  # others may be escaped
                    expected.append((f"the tool call of {description}", value))
    for key in ("reasoning_content", "reasoning", "thinking"):
        if messages[-1]["role"] == "assistant" and messages[-1].get(key):
            expected.append((f"the {key} of the last message", messages[-1][key]))
    for tool in tools:
        name = tool.get("function", tool)["name"] if isinstance(tool, dict) else tool.__name__
        expected.append((f"the tool '{name}'", name))
    for description, piece in expected:
        if piece.strip() not in text and json.dumps(piece.strip(), ensure_ascii=False)[1:-1] not in text:
            raise ValueError(f"the model's chat template does not render {description}: {piece!r:.60}")


def encode_texts(tokenizer: Tokenizer, texts: list[str], is_plain: list[bool]) -> list[list[int]]:
    """Plain text, unlike a rendered chat, gets the tokenizer's BOS prefix, but never twice and with no EOS token."""
    probe = max(texts, key=len).strip()[:100]
    with_special = tokenizer.encode(probe)
    without_special = tokenizer.encode(probe, add_special_tokens=False)
    offsets = range(len(with_special) + 1)
    prefix = next(with_special[:x] for x in offsets if with_special[x : x + len(without_special)] == without_special)
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for ids, text, needs_prefix in zip(encoded, texts, is_plain, strict=True):
        if needs_prefix and not text.startswith(tokenizer.bos_token or ()):
            ids[:0] = prefix
    return encoded


def exceeds_token_limit(tokenizer: Tokenizer, text: str, max_tokens: int) -> bool:
    """Detect a far too long text in bounded memory. Each chunk boundary may add a few tokens."""
    token_count = 0
    for start in range(TOKENIZER_CHUNK_CHARACTERS, len(text), TOKENIZER_CHUNK_CHARACTERS):
        token_count += len(tokenizer.encode(text[start - TOKENIZER_CHUNK_CHARACTERS : start], verbose=False)) - 16
        if token_count > max_tokens:
            return True
    return False


def tokenize_prompts(
    split: DatasetSplit, processor: Processor, template_options: Row, max_length: int, progress: Progress
) -> list[Prompt]:
    """Tokenize once: the generator and the trainer both use these ids. Prompts over `max_length` are dropped."""
    tokenizer = get_tokenizer(processor)

    def prepare_prompt(index: int) -> Prompt:
        try:
            prompt = render_prompt(split.rows[index], processor, template_options)
            prompt.text.encode()  # the tokenizer would reject a lone surrogate without naming the row
            prompt.index = -1 if exceeds_token_limit(tokenizer, prompt.text, max_length) else index
        except Exception as error:
            raise RunError(f"Row {index + 1} of {split.label} cannot be used: {error}") from None
        progress()
        return prompt

    def tokenize_image_prompt(prompt: Prompt) -> None:
        try:
            prompt.ids = process_images(processor, [prompt])["input_ids"][0].tolist()
        except Exception as error:
            raise RunError(f"Row {prompt.index + 1} of {split.label} cannot be used: {error}") from None
        progress()

    prompts = [prompt for prompt in map(prepare_prompt, range(len(split.rows))) if prompt.index >= 0]
    image_prompts = [prompt for prompt in prompts if prompt.images]
    with ThreadPoolExecutor(4) as pool:  # the first runs alone, because a tokenizer's first call mutates it
        list(pool.map(tokenize_image_prompt, image_prompts[:1]))
        list(pool.map(tokenize_image_prompt, image_prompts[1:]))
    for batch in itertools.batched((prompt for prompt in prompts if not prompt.images), 1024):
        is_plain = [isinstance(prompt.row["prompt"], str) for prompt in batch]
        for prompt, ids in zip(batch, encode_texts(tokenizer, [x.text for x in batch], is_plain), strict=True):
            if not ids:
                raise RunError(f"Row {prompt.index + 1} of {split.label} cannot be used: its prompt has zero tokens.")
            prompt.ids = ids
            prompt.text = ""
        progress()
    prompts = [prompt for prompt in prompts if len(prompt.ids) <= max_length]
    for index, prompt in enumerate(prompts):
        prompt.index = index
    return prompts


def get_context_length(model_config: ModelConfig, requested_length: int | None) -> int:
    """`requested_length` may exceed max_position_embeddings as far as RoPE scaling extends it."""
    text_config = model_config.get_text_config()
    native_length = getattr(text_config, "max_position_embeddings", None) or 2**31
    rope = getattr(text_config, "rope_parameters", None) or {}
    scaled_length = (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or native_length)
    return min(requested_length or native_length, max(native_length, int(scaled_length)))


def set_template_date(date: datetime) -> AbstractContextManager:
    """Templates that print the date get the run's start date, so that a resumed run has the same prompts."""
    return mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: date))


def create_prompts(
    split: DatasetSplit, processor: Processor, config: Config, context_length: int, date: datetime, progress: Progress
) -> list[Prompt]:
    max_length = context_length - config.max_completion_length
    with set_template_date(date):
        prompts = tokenize_prompts(split, processor, config.chat_template_kwargs, max_length, progress)
    reason = f"leave no room for max_completion_length {config.max_completion_length} in {context_length} tokens"
    if split.rows and not prompts:
        raise RunError(f"All prompts in {split.label} {reason}.")
    if len(prompts) < len(split.rows):
        log_message(
            f"Dropped {len(split.rows) - len(prompts)} of {len(split.rows)} prompts in {split.label} that {reason}."
        )
    return prompts


@lru_cache(maxsize=2)
def get_epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # RandomState is stable across NumPy versions


def get_prompt_batch(prompts: list[Prompt], start_position: int, batch_size: int, config: Config) -> list[Prompt]:
    batch = []
    for position in range(start_position, start_position + batch_size):
        epoch, index = divmod(position, len(prompts))
        if config.shuffle_dataset:
            index = get_epoch_order(len(prompts), config.seed, epoch)[index]
        batch.append(replace(prompts[index], seed=derive_seed(config.seed, position)))
    return batch


def derive_seed(*parts: object) -> int:
    """All randomness derives from the seed and a position in the run, so checkpoints need no RNG state."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


def seed_global_rngs(config: Config, step: int) -> None:
    transformers.set_seed(derive_seed(config.seed, step, get_rank() // get_ranks_per_engine(config)) % 2**32)


# 12. Memory plan ######################################################################################################

USABLE_MEMORY_FRACTION = 0.97
RESERVED_BYTES = GIB // 2  # for kernels and library workspaces that load after planning
ENGINE_OVERHEAD_BYTES = 3 * GIB  # vLLM's activations and CUDA graphs
MIN_ENGINE_OVERHEAD_BYTES = GIB // 2
SLEEPING_ENGINE_BYTES = GIB
KV_BLOCK_TOKENS = 64  # vLLM's default; hybrid models use a multiple
TYPICAL_CACHE_FRACTION = 1 / 3  # of the worst case: most samples end early, and vLLM queues the rest
PREFERRED_PACK_TOKENS = 4096  # smaller packs repeat prompts and images
MAX_ENGINE_SEQUENCES = 1024
CUSTOM_ROLLOUT_TOKENS = 4096  # a custom rollout may lengthen prompts, for example with tool schemas


class RolloutShape(NamedTuple):
    max_prompt_length: int
    max_completion_length: int
    train_batch: tuple[int, int]  # prompts in one engine at a time, and samples per prompt
    eval_batch: tuple[int, int]
    max_image_count: int  # per prompt
    engine_context_length: int

    @property
    def max_length(self) -> int:
        return self.max_prompt_length + self.max_completion_length


class MemoryEstimate(NamedTuple):
    """Bytes on one GPU."""

    resident: float  # weights, master weights, Adam moments and reference
    gradients: float
    token: float  # activations of one token
    checkpointed_token: float
    engine: float  # without its KV cache
    cached_token: float
    cached_sample: float  # partly filled blocks and recurrent state
    max_pack_tokens: int  # larger packs are no faster


class MemoryPlan(NamedTuple):
    pack_tokens: int
    checkpoint_activations: bool
    sleep: bool = False
    engine_bytes: int = 0
    cache_bytes: int = 0

    def __str__(self) -> str:
        engine = f"vLLM {self.engine_bytes / GIB:.1f} GiB, sleep={self.sleep}; " if self.engine_bytes else ""
        return f"{engine}packs of {self.pack_tokens} tokens; gradient_checkpointing={self.checkpoint_activations}"


def get_rollout_shape(
    config: Config, train_prompts: list[Prompt], eval_prompts: list[Prompt], context_length: int, hooks: Hooks
) -> RolloutShape:
    max_prompt_length = max(len(prompt.ids) for prompt in train_prompts + eval_prompts)
    margin = 0 if hooks.rollout is sample_and_score else CUSTOM_ROLLOUT_TOKENS
    needed_length = min(context_length, max_prompt_length + config.max_completion_length + margin)
    engine_count = get_world_size() // get_ranks_per_engine(config)
    train_count = math.ceil(get_prompts_per_step(config) / engine_count) * (1 + config.max_staleness)
    eval_count = min(math.ceil(len(eval_prompts) / engine_count), get_eval_batch_size(config))
    return RolloutShape(
        max_prompt_length=max_prompt_length,
        engine_context_length=config.vllm_max_model_length or needed_length,
        max_completion_length=config.max_completion_length,
        train_batch=(train_count, config.num_generations),
        eval_batch=(eval_count, config.num_generations_eval),
        max_image_count=max(len(prompt.images) for prompt in train_prompts + eval_prompts),
    )


def estimate_cache_bytes(text_config: ModelConfig, itemsize: int, rank_count: int) -> tuple[float, float]:
    """Return the KV cache bytes of one token, and the additional bytes of one sample, on one tensor-parallel rank."""
    options = vars(text_config)
    kv_heads = max(1, (options.get("num_key_value_heads") or text_config.num_attention_heads) // rank_count)
    layer_token_bytes = 2 * itemsize * kv_heads * get_max_head_dim(text_config)
    recurrent_layers = (options.get("layer_types") or []).count("linear_attention")
    token_bytes = layer_token_bytes * (text_config.num_hidden_layers - recurrent_layers)
    state_shape = [options.get(f"linear_{key}", 0) for key in ("num_value_heads", "key_head_dim", "value_head_dim")]
    state_bytes = 1.1 * 4 * math.prod(state_shape) / rank_count  # in fp32, plus the convolution state
    # vLLM enlarges its blocks until one holds a layer's recurrent state, and a running sample has two such states.
    block_tokens = KV_BLOCK_TOKENS * max(1, math.ceil(state_bytes / layer_token_bytes / KV_BLOCK_TOKENS))
    # A sample has a partly filled last block, and its own copy of the prompt's last block.
    return token_bytes, 2 * block_tokens * (token_bytes + recurrent_layers * layer_token_bytes)


def estimate_memory(
    model: Model, config: Config, dtype: torch.dtype, layout: PackLayout, is_compiled: bool, has_images: bool
) -> MemoryEstimate:
    text_config = model.config.get_text_config()
    options = vars(text_config)
    itemsize = dtype.itemsize
    hidden_size = text_config.hidden_size
    layer_count = text_config.num_hidden_layers
    head_count = text_config.num_attention_heads + (
        options.get("num_key_value_heads") or text_config.num_attention_heads
    )
    mlp_size = options.get("intermediate_size") or 4 * hidden_size
    expert_count = options.get("num_experts_per_tok") or options.get("top_k_experts") or 0
    mlp_size = max(mlp_size, expert_count * (options.get("moe_intermediate_size") or mlp_size))
    delta_net_size = options.get("linear_num_value_heads", 0) * options.get("linear_value_head_dim", 0)
    attention_size = max(3 * head_count * get_max_head_dim(text_config), 18 * delta_net_size)
    layer_bytes = itemsize * (4 * hidden_size + attention_size + 3 * mlp_size)
    layer_bytes *= 1.15 if is_compiled else 2.5  # measured overheads, with and without kernel fusion
    other_token_bytes = text_config.vocab_size * (4 * itemsize if layout == "padded" else 1.5 if is_compiled else 5)
    if has_images:  # each tower layer's input, and one layer's activations (about 40 times its width), per patch
        tower = model.config.vision_config.to_dict()
        patch_bytes = itemsize * tower.get("hidden_size", 1280) * (40 + tower.get("num_hidden_layers", 32))
        other_token_bytes += tower.get("spatial_merge_size", 4) ** 2 * patch_bytes

    shard_count = get_world_size() if is_fsdp_enabled() else 1
    weight_bytes = itemsize * model.num_parameters()
    trainable_count = model.num_parameters(only_trainable=True)
    optimizer_bytes = 8 + (4 if dtype != torch.float32 else 0) + (itemsize if config.beta else 0)
    gathered_bytes = 0 if shard_count == 1 else weight_bytes / 8 if is_resharding_enabled() else weight_bytes
    cached_token, cached_sample = estimate_cache_bytes(text_config, itemsize, config.vllm_tensor_parallel_size)
    return MemoryEstimate(
        resident=(weight_bytes + trainable_count * optimizer_bytes) / shard_count,
        gradients=4 * trainable_count / shard_count
        + 2 * itemsize * hidden_size * text_config.vocab_size
        + gathered_bytes,
        token=layer_bytes * layer_count + other_token_bytes,
        checkpointed_token=itemsize * hidden_size * layer_count + 3 * layer_bytes + other_token_bytes,
        engine=weight_bytes / config.vllm_tensor_parallel_size + ENGINE_OVERHEAD_BYTES,
        cached_token=cached_token,
        cached_sample=cached_sample,
        max_pack_tokens=16384 if is_compiled or layout == "padded" else MAX_DENSE_MASK_TOKENS,
    )


def plan_cache(
    estimate: MemoryEstimate, config: Config, shape: RolloutShape, budget: float, total_bytes: int
) -> tuple[float, float]:
    """Return the minimum and the target size of a colocated engine's KV cache. The minimum prefers to fit `budget`."""

    def get_worst_case(prompt_count: int, sample_count: int) -> float:
        sample_bytes = estimate.cached_sample + estimate.cached_token * shape.max_completion_length
        return prompt_count * (estimate.cached_token * shape.max_prompt_length + sample_count * sample_bytes)

    one_sample = estimate.cached_token * shape.engine_context_length + 2 * estimate.cached_sample
    if fraction := config.vllm_gpu_memory_utilization:
        cache_bytes = fraction * total_bytes - estimate.engine
        if cache_bytes < one_sample - (ENGINE_OVERHEAD_BYTES - MIN_ENGINE_OVERHEAD_BYTES):
            raise RunError(f"vllm_gpu_memory_utilization {fraction} cannot hold the model and one sample. Raise it.")
        return cache_bytes, cache_bytes
    train_bytes = get_worst_case(*shape.train_batch)
    eval_bytes = get_worst_case(*shape.eval_batch) * TYPICAL_CACHE_FRACTION
    minimum = max(min(train_bytes * TYPICAL_CACHE_FRACTION, budget), one_sample)
    return minimum, max(train_bytes, eval_bytes, 2 * one_sample, GIB / 4)


def plan_memory(
    estimate: MemoryEstimate, config: Config, shape: RolloutShape, free_bytes: int, total_bytes: int, is_colocated: bool
) -> MemoryPlan:
    """Return the fastest plan that fits: sleep only if needed, and checkpoint activations only after that."""
    available = USABLE_MEMORY_FRACTION * free_bytes - RESERVED_BYTES - estimate.resident
    can_sleep = is_colocated and not config.max_staleness and config.vllm_enable_sleep_mode is not False
    min_cache = target_cache = engine_bytes = 0.0
    if is_colocated:
        cache_budget = (available - estimate.engine) * (0.8 if can_sleep else 0.3)
        min_cache, target_cache = plan_cache(estimate, config, shape, cache_budget, total_bytes)
        engine_bytes = estimate.engine + min_cache
    unit_tokens = shape.max_length + (shape.max_completion_length if config.algorithm == "online_dpo" else 0)
    min_tokens = max(config.micro_batch_tokens or 0, unit_tokens)
    preferred_tokens = min_tokens if config.micro_batch_tokens else max(min_tokens, PREFERRED_PACK_TOKENS)
    sleep_choices = [False, True] if can_sleep and not config.vllm_enable_sleep_mode else [can_sleep]
    checkpoint_choices = [False, True] if config.gradient_checkpointing is None else [config.gradient_checkpointing]
    preferred_plans = itertools.product([preferred_tokens], checkpoint_choices, sleep_choices)
    for tokens, checkpointing, sleep in [*preferred_plans, (min_tokens, checkpoint_choices[-1], sleep_choices[-1])]:
        token_bytes = estimate.checkpointed_token if checkpointing else estimate.token
        update_surplus = available - estimate.gradients - tokens * token_bytes
        update_surplus -= SLEEPING_ENGINE_BYTES if sleep else engine_bytes
        generation_surplus = available - engine_bytes if sleep else update_surplus
        if min(update_surplus, generation_surplus) >= 0:  # the cache gets up to half of it, and packs the rest
            extra_cache = min(target_cache - min_cache, generation_surplus / 2)
            tokens += int((update_surplus - (0 if sleep else extra_cache)) / token_bytes)
            tokens = config.micro_batch_tokens or min(tokens, estimate.max_pack_tokens)
            return MemoryPlan(
                tokens, checkpointing, sleep, int(engine_bytes + extra_cache), int(min_cache + extra_cache)
            )
    suggestions = {
        "set use_peft: true": not config.use_peft,
        "lower max_completion_length": True,
        "unset any memory options": True,
        "set max_staleness: 0 so that vLLM can sleep": is_colocated and config.max_staleness,
        "set vllm_mode: server": is_colocated,
        "put the server on other GPUs with CUDA_VISIBLE_DEVICES (both default to GPU 0)": config.vllm_mode == "server",
    }
    raise RunError(
        f"This run needs about {-min(update_surplus, generation_surplus) / GIB:.1f} GiB more than the"
        f" {free_bytes / GIB:.1f} GiB free on the GPU. You could"
        f" {', '.join(text for text, applies in suggestions.items() if applies)}, or shard over more GPUs with FSDP."
    )


# 13. Distributed ######################################################################################################

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_ranks_per_engine(config: Config) -> int:
    return get_world_size() if config.vllm_mode == "server" else config.vllm_tensor_parallel_size


def get_zero_stage() -> str | None:
    """Return the stage of an accelerate config for DeepSpeed, which is empty if a separate JSON file sets it."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") != "true":
        return None
    has_json_file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none").lower() != "none"
    return "" if has_json_file else os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "")


def is_fsdp_enabled() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP") == "true" or get_zero_stage() is not None


def is_resharding_enabled() -> bool:
    return get_zero_stage() != "2" and os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"


def all_gather_objects[T](value: T, process_group: ProcessGroup) -> list[T]:
    values = [value] * (dist.get_world_size(process_group) if process_group else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, process_group)
    return values


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded value. For a sharded tensor this is a collective."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def distribute_like(template: Any, value: Tensor) -> Tensor:
    """Move the unsharded `value` to the device of `template`, and shard it in the same way."""
    if not hasattr(template, "placements"):
        return value.to(template.device)
    return dist.tensor.distribute_tensor(value, template.device_mesh, template.placements, src_data_rank=None)


def prepare_group_for_gather(group: Group, dataset: list[Prompt]) -> Group:
    """Number the engine globally, and omit the row and images, which every rank already has."""
    prompt = group.prompt
    original = dataset[prompt.index] if 0 <= prompt.index < len(dataset) else None
    if original and prompt.row is original.row and prompt.images is original.images:
        prompt = replace(prompt, row={}, images=[])
    else:
        prompt = replace(prompt, index=-1)
    # Extras may hold objects that cannot be pickled, and from here on they are only logged.
    samples = [replace(x, extras=json.loads(format_json(x.extras))) if x.extras else x for x in group.samples]
    return replace(group, prompt=prompt, samples=samples, engine_index=get_rank() + group.engine_index)


def merge_gathered_groups(shards: list[list[Group]], dataset: list[Prompt]) -> list[Group]:
    """Interleave the ranks' groups, which restores the order of the prompts, and restore rows and images."""
    groups = [group for groups in itertools.zip_longest(*shards) for group in groups if group]
    for prompt in (group.prompt for group in groups if group.prompt.index >= 0):
        prompt.row = dataset[prompt.index].row
        prompt.images = dataset[prompt.index].images
    return groups


@contextmanager
def merge_changes_across_ranks(state: Row, process_group: ProcessGroup) -> Iterator[None]:
    """Apply each rank's changes to top-level keys on all ranks. If several change one key, the lowest rank wins."""
    previous = copy_json_state(state) if process_group else {}
    yield
    if process_group:
        for rank_state in reversed(all_gather_objects(copy_json_state(state), process_group)):
            state.update({key: x for key, x in rank_state.items() if key not in previous or previous[key] != x})
            for key in previous.keys() - rank_state.keys():
                state.pop(key, None)


def copy_json_state(state: Row) -> Row:
    with suppress(TypeError, ValueError):
        if (restored := json.loads(json.dumps(state, allow_nan=False))) == state:
            return restored
    raise RunError("run.state must survive a JSON round trip: use string keys, lists and finite numbers.")


def use_loopback_interface() -> None:
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def init_local_process_group(store: dist.Store | None = None, rank: int = 0, world_size: int = 1) -> None:
    """Initialize torch.distributed within this machine, with no rendezvous port and no listener beyond loopback."""
    use_loopback_interface()
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store or dist.HashStore(), rank=rank, world_size=world_size)


def check_launch_environment() -> None:
    getenv = os.environ.get
    offload_devices = {getenv(f"ACCELERATE_DEEPSPEED_OFFLOAD_{kind}_DEVICE", "none") for kind in ("OPTIMIZER", "PARAM")}
    has_fsdp_equivalent = get_zero_stage() in ("2", "3") and offload_devices == {"none"}
    if has_fsdp_equivalent and getenv("RANK", "0") == "0":
        log_message(
            f"Running DeepSpeed ZeRO-{get_zero_stage()} as the equivalent FSDP2 layout. Its other settings are unused."
        )
    advice = "Use configs/accelerate/zero2.yaml or zero3.yaml, which shard with FSDP2"
    task_count = max(int(getenv(key, "1")) for key in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"))
    expects_peers = task_count > 1 or getenv("MASTER_ADDR") and getenv("ACCELERATE_MIXED_PRECISION")
    unsupported = {
        f"this DeepSpeed configuration. {advice}": get_zero_stage() is not None and not has_fsdp_equivalent,
        f"Megatron. {advice}": getenv("ACCELERATE_USE_MEGATRON_LM") == "true",
        f"a parallelism_config. {advice}": getenv("ACCELERATE_USE_PARALLELISM_CONFIG") == "true",
        f"FSDP1. {advice}": getenv("ACCELERATE_USE_FSDP") == "true" and getenv("FSDP_VERSION") != "2",
        f"offloaded parameters. {advice}, or LoRA": is_fsdp_enabled() and getenv("FSDP_OFFLOAD_PARAMS") == "true",
        "fp16 or fp8. Use mixed_precision: bf16": getenv("ACCELERATE_MIXED_PRECISION") in ("fp16", "fp8"),
        "processes that are not connected. Use configs/accelerate/ddp.yaml, or set WORLD_SIZE=1 for one process": (
            expects_peers and not getenv("WORLD_SIZE")
        ),
    }
    for description, is_used in unsupported.items():
        if is_used:
            raise RunError(f"rlkit cannot train with {description}.")


def init_distributed(config: Config, cleanup: ExitStack) -> torch.device:
    """Join the processes that the launcher started, and return this rank's device."""
    check_launch_environment()
    getenv = os.environ.get
    device = torch.device("cuda", int(getenv("LOCAL_RANK", "0"))) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif getenv("ACCELERATE_MIXED_PRECISION") and getenv("OMP_NUM_THREADS") == "1":  # accelerate's default for GPUs
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(1, (psutil.cpu_count(logical=False) or 1) // int(getenv("LOCAL_WORLD_SIZE", "1"))))
    if not dist.is_initialized():
        cleanup.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if int(getenv("WORLD_SIZE", "1")) > 1:
            if getenv("WORLD_SIZE") == getenv("LOCAL_WORLD_SIZE"):
                use_loopback_interface()
            print(f"rlkit: Rank {getenv('RANK')} is waiting for all {getenv('WORLD_SIZE')} ranks.", file=sys.stderr)
            faulthandler.dump_traceback_later(max(config.stall_timeout, 60), file=2, exit=True)
            cleanup.callback(faulthandler.cancel_dump_traceback_later)
            # The watchdog enforces timeouts, so the process group's own is effectively disabled.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1))
        elif is_fsdp_enabled():
            init_local_process_group()
    if get_world_size() % config.vllm_tensor_parallel_size:
        size = config.vllm_tensor_parallel_size
        raise RunError(f"vllm_tensor_parallel_size {size} must divide the number of processes, {get_world_size()}.")
    return device


class RunInterrupted(BaseException):
    """A signal, a stall or another rank's failure. Not an Exception, so that reward code does not catch it."""


class RunState(enum.Enum):
    RUNNING = enum.auto()
    FAILED = enum.auto()  # the main threads have not all seen the failure, so collectives are unsafe
    FAILURE_SYNCHRONIZED = enum.auto()  # all ranks raised from the same `run_on_all_ranks` call
    PEER_LOST = enum.auto()


class Watchdog:
    """Ends a run that makes no progress, ends all ranks when one fails, and times the phases.

    A thread exchanges heartbeats with the other ranks. On a failure it interrupts the main thread where that is safe
    (see `run_on_all_ranks`), so that a checkpoint can be saved. If the main thread does not respond, the process exits.
    """

    GRACE_SECONDS = 10.0
    PEER_LOST_MESSAGE = "Another rank has exited or is unresponsive. Its own output may show the cause."

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.phase_timeout = timeout
        self.phase_name = "start-up"
        self.last_progress_time = time.monotonic()
        self.phase_seconds: dict[str, float] = defaultdict(float)  # over the run
        self.step_start_seconds: dict[str, float] = {}
        self.step_start_time = 0.0
        self.state = RunState.RUNNING
        self.error_message = ""
        self.signal_number = 0
        self.is_interruptible = False
        self.next_interrupt_time = 0.0
        self.is_in_synchronized_call = False  # the weights do not change during `run_on_all_ranks`
        self.save_before_exit: Callable[[], None] = lambda: None
        self.is_finished = threading.Event()
        self.process_group: ProcessGroup = None  # for the main thread's Python objects
        self.heartbeat_group: ProcessGroup = None
        if get_world_size() > 1:
            create_group: Callable = partial(dist.new_group, backend="gloo")
            self.process_group = create_group(timeout=timedelta(days=1))
            self.heartbeat_group = create_group(timeout=timedelta(seconds=max(timeout, 60)))

    def report_progress(self) -> None:
        self.last_progress_time = time.monotonic()

    def is_stalled(self) -> bool:
        return time.monotonic() - self.last_progress_time > self.phase_timeout

    @contextmanager
    def track_phase(
        self, name: str, description: str = "", min_timeout: float = 0, is_progress: bool = True
    ) -> Iterator[None]:
        """Add the block's duration to `phase_seconds[name]`. A stall message quotes `description`.

        With `is_progress`, entering and leaving the block reset the stall timer.
        """
        outer_phase = (self.phase_name, self.phase_timeout)
        start_time = time.monotonic()
        if is_progress:
            self.report_progress()
        self.phase_name = description or name
        self.phase_timeout = max(self.timeout, min_timeout)
        try:
            yield
        finally:
            if is_progress:
                self.report_progress()
            self.phase_name, self.phase_timeout = outer_phase
            self.phase_seconds[name] += time.monotonic() - start_time

    def start_step_timer(self) -> None:
        self.step_start_seconds = self.phase_seconds.copy()
        self.step_start_time = time.monotonic()

    def get_step_times(self) -> Metrics:
        times: Metrics = {"step_time": time.monotonic() - self.step_start_time}
        for name in ("sync", "generation", "rewards", "update"):
            times[f"time/{name}"] = self.phase_seconds[name] - self.step_start_seconds[name]
        return times

    def run_on_all_ranks[T](self, function: Callable[[], T], is_interruptible: bool = False) -> list[T]:
        """Return every rank's result. If any rank fails or receives a signal, all raise here and can save together."""
        result = error = None
        self.is_in_synchronized_call = True
        try:
            try:
                self.next_interrupt_time = 0.0
                self.is_interruptible = is_interruptible
                self.handle_signal()
                result = function()
            finally:
                self.is_interruptible = False
        except (Exception, RunInterrupted) as raised:
            error = raised
            self.record_failure(describe_failure(raised))
        with self.track_phase("waiting", "waiting for the other ranks", self.phase_timeout):
            outcomes = all_gather_objects((result, self.error_message, self.signal_number), self.process_group)
        self.is_in_synchronized_call = False
        results, error_messages, signal_numbers = zip(*outcomes, strict=True)
        if not any(error_messages + signal_numbers):
            return list(results)
        self.state = RunState.FAILURE_SYNCHRONIZED
        if any(signal_numbers):
            raise KeyboardInterrupt(signal.Signals(max(signal_numbers)).name)
        raise error if isinstance(error, Exception) else RunError(next(filter(None, error_messages)))

    def run_on_rank_zero[T](self, function: Callable[[], T], is_interruptible: bool = False) -> T:
        """Every rank receives rank 0's result or error."""
        results: list = self.run_on_all_ranks(function if get_rank() == 0 else lambda: None, is_interruptible)
        return results[0]

    def record_failure(self, error_message: str) -> None:
        self.error_message = self.error_message or error_message
        if self.state is RunState.RUNNING:
            self.state = RunState.FAILED

    def record_stall(self, phase_names: Sequence[str]) -> None:
        if self.state in (RunState.RUNNING, RunState.FAILURE_SYNCHRONIZED):
            by_rank = "; ".join(f"rank {rank}: {name}" for rank, name in enumerate(phase_names))
            location = by_rank if len(phase_names) > 1 else phase_names[0]
            self.error_message = (
                f"No progress for {self.phase_timeout:g} s (stall_timeout) in {location}. See the stacks."
            )
            self.state = RunState.FAILED
            faulthandler.dump_traceback(2)

    def handle_signal(self, number: int = 0, frame: Any = None) -> None:
        if number == signal.SIGINT and self.signal_number:  # a second Ctrl-C
            signal.default_int_handler(number, frame) if "ipykernel" in sys.modules else os._exit(130)
        if number in STOP_SIGNALS:
            self.signal_number = number
        if number == signal.SIGVTALRM and self.is_stalled():  # code that holds the GIL starves the watchdog thread
            self.record_stall([self.phase_name])
        is_stopping = self.error_message or self.signal_number
        if is_stopping and self.is_interruptible and time.monotonic() >= self.next_interrupt_time:
            # Raised repeatedly, because an `except:` may swallow it and an `__exit__` may block.
            self.next_interrupt_time = time.monotonic() + 1
            raise RunInterrupted

    def exchange_heartbeats(self, has_signals: bool, is_started: threading.Event) -> None:
        exit_deadline = math.inf
        while True:
            faulthandler.dump_traceback_later(self.phase_timeout + 3 * self.GRACE_SECONDS, file=2, exit=True)  # no GIL
            if has_signals:  # ITIMER_VIRTUAL leaves SIGALRM to reward functions
                signal.setitimer(signal.ITIMER_VIRTUAL, 5, 1)
            is_started.set()
            is_finished = self.is_finished.wait(0.25)
            heartbeat = (is_finished or self.is_stalled(), self.phase_name, self.error_message, is_finished)
            try:
                heartbeats = all_gather_objects(heartbeat, self.heartbeat_group)
            except RuntimeError:
                self.record_failure(self.PEER_LOST_MESSAGE)
                self.state = RunState.PEER_LOST
                return None if is_finished else self.exit_process()
            stalled_flags, phase_names, error_messages, finished_flags = zip(*heartbeats, strict=True)
            if all(finished_flags) or is_finished and self.state is RunState.FAILED:
                return None
            for error_message in filter(None, error_messages):
                self.record_failure(error_message)
            if all(stalled_flags):
                self.record_stall(phase_names)
            if self.signal_number and self.is_interruptible:
                self.record_failure(f"Stopped by {signal.Signals(self.signal_number).name}.")
            if self.state is RunState.FAILED:
                exit_deadline = min(exit_deadline, time.monotonic() + self.GRACE_SECONDS)
                if time.monotonic() > exit_deadline:
                    self.exit_process()
                if has_signals and self.is_interruptible:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def exit_process(self) -> None:
        """Exit without the main thread, after saving a checkpoint if the weights are stable."""
        try:
            print(f"rlkit: {escape_control_characters(self.error_message)}", file=sys.stderr, flush=True)
            if self.is_in_synchronized_call:
                faulthandler.dump_traceback_later(max(self.timeout, 60), file=2, exit=True)
                self.save_before_exit()
        finally:
            os._exit(1)

    @contextmanager
    def monitor(self) -> Iterator[None]:
        has_signals = threading.current_thread() is threading.main_thread()
        numbers = {*STOP_SIGNALS, signal.SIGVTALRM} if has_signals else set()
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.discard(signal.SIGHUP)
        handlers = {number: signal.signal(number, self.handle_signal) for number in numbers}
        earlier_threads = set(threading.enumerate())
        is_started = threading.Event()
        thread = threading.Thread(target=self.exchange_heartbeats, args=[has_signals, is_started], daemon=True)
        thread.start()
        is_started.wait()
        try:
            yield
        except BaseException as error:
            earlier_message = self.error_message
            self.record_failure(describe_failure(error))
            self.is_finished.set()
            thread.join()
            limit_exit_wait(set(threading.enumerate()) - earlier_threads, self.GRACE_SECONDS)
            if self.state is RunState.PEER_LOST and isinstance(error, RuntimeError):  # a broken collective
                raise RunError(earlier_message or self.PEER_LOST_MESSAGE) from None
            raise
        finally:
            self.is_finished.set()
            thread.join()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            faulthandler.cancel_dump_traceback_later()
            for number, handler in handlers.items():
                signal.signal(number, handler)


def limit_exit_wait(threads: set[threading.Thread], timeout: float) -> None:
    """The interpreter joins non-daemon threads at exit. Exit anyway if one of `threads` is stuck for `timeout` then."""

    def exit_if_blocked() -> None:
        if any(thread.is_alive() and not thread.daemon for thread in threads):
            os._exit(1)

    def wait_for_interpreter_exit() -> None:
        is_exiting.wait()
        time.sleep(timeout)
        exit_if_blocked()

    if any(not thread.daemon for thread in threads):
        is_exiting = threading.Event()
        threading.Thread(target=wait_for_interpreter_exit, daemon=True).start()
        threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]  # `atexit` runs only after the join


def describe_failure(error: BaseException) -> str:
    return f"Rank {get_rank()} failed: {error if isinstance(error, RunError) else repr(error)}"


# 14. Logs and checkpoints #############################################################################################

FORMAT_VERSION = 2  # of run directories and checkpoints
LOG_NAMES = ("metrics.jsonl", "eval.jsonl", "completions.jsonl", "eval_completions.jsonl")
PRINTED_METRICS = (
    "reward",
    "eval_reward",
    "loss",
    "kl",
    "teacher_kl",
    "entropy",
    "completions/mean_length",
    "step_time",
)
SECRET_KEY_PATTERN = re.compile(
    r"(^|(^|[_-])(hf|auth|access|api|hub|bearer|session)[_-])token$|(api|access|private)[_-]?key|secret|password"
    r"|credential|authorization",
    re.IGNORECASE,
)
CHECKPOINT_INTERVAL_SECONDS = 600
SAVE_TIMEOUT = 1800
SNAPSHOT_THREADS = 8


def escape_control_characters(text: str) -> str:
    """Keep text from users, models and servers from controlling the terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def log_message(message: str) -> None:
    if get_rank() == 0:
        tqdm.write(f"rlkit: {escape_control_characters(message)}", file=sys.stderr)


def redact_secrets(value: Any) -> Any:
    """Remove secret entries at any depth. Options pass through here on the way to every file, log and message."""
    if isinstance(value, dict):
        return {key: redact_secrets(item) for key, item in value.items() if not SECRET_KEY_PATTERN.search(str(key))}
    return [redact_secrets(item) for item in value] if isinstance(value, list) else value


def compute_mean(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return math.fsum(known_values) / len(known_values) if known_values else None


def average_metrics(records: list[Metrics]) -> Metrics:
    return {key: compute_mean(record.get(key) for record in records) for record in records for key in record}


def compute_rollout_metrics(groups: list[Group], config: Config | None = None) -> Metrics:
    """With `config`, add the metrics that apply only to training steps."""
    samples = list_samples(groups)
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    metrics = {
        "reward": compute_mean(rewards),
        "reward_std": float(np.std(rewards, ddof=1)) if len(rewards) > 1 else None,
        "frac_reward_zero_std": compute_mean(map(has_constant_reward, groups)),
        "completions/mean_length": compute_mean(map(count_generated_tokens, samples)),
        "completions/clipped_ratio": compute_mean(sample.finish == "length" for sample in samples),
    }
    for name in dict.fromkeys(name for sample in samples for name in sample.scores):
        scores = [sample.scores.get(name) for sample in samples]
        metrics[f"rewards/{name}/mean"] = compute_mean(scores)
        metrics[f"rewards/{name}/unscored_fraction"] = scores.count(None) / len(scores)
    if config and config.max_staleness:
        metrics["staleness"] = max((group.staleness for group in groups), default=0)
    return metrics


class MetricAccumulator:
    """Sums and counts over packs, kept on the device until they are reduced."""

    def __init__(self) -> None:
        self.totals: dict[str | int, Tensor] = {}  # an integer key is an engine's log-prob difference

    def add_metric(self, key: str | int, values: Tensor, mask: Tensor) -> None:
        total = torch.stack([torch.where(mask, values.detach().float(), 0).sum(), mask.sum()])
        self.totals[key] = self.totals.get(key, 0) + total

    def add_sampler_metrics(self, pack: Pack, logprob_difference: Tensor, entropy: Tensor) -> None:
        difference = logprob_difference.abs()
        for engine_index in {group.engine_index for group in pack.inputs.groups}:
            self.add_metric(engine_index, difference, pack.has_lp_sampler & (pack.inputs.engine_index == engine_index))
        self.add_metric("sampling/sampling_logp_difference/mean", difference, pack.has_lp_sampler)
        self.add_metric("entropy", entropy, torch.ones_like(pack.has_lp_sampler))

    def add_loss_metrics(self, pack: Pack, loss: Tensor, metrics: dict[str, Tensor]) -> None:
        self.totals["loss"] = self.totals.get("loss", 0) + F.pad(loss.detach()[None], (0, 1))  # count 0 keeps the sum
        is_trained = pack.weight > 0  # (S,)
        for name, value in metrics.items():
            values = torch.as_tensor(value, device=loss.device)
            if BUILT_IN_METRICS.fullmatch(name) or values.shape not in ((), is_trained.shape, pack.owner.shape):
                raise RunError(
                    f"The loss function returned the metric '{name}' with shape {tuple(values.shape)}. Expected a name"
                    " that is not built in, and a scalar, one value per sample or one value per loss token."
                )
            self.add_metric(name, values, is_trained if values.shape == is_trained.shape else is_trained[pack.owner])

    def reduce_across_ranks(self, process_group: ProcessGroup) -> tuple[Metrics, dict[int, float]]:
        """Return the mean metrics and each engine's mean log-prob difference, and reset the sums."""
        sums: dict[str | int, np.ndarray] = {"loss": np.zeros(2)}
        for totals in all_gather_objects({key: x.cpu().numpy() for key, x in self.totals.items()}, process_group):
            for key, total in totals.items():
                sums[key] = sums.get(key, 0) + total
        self.totals = {}
        means = {key: float(total / max(count, 1)) for key, (total, count) in sums.items()}
        metrics: Metrics = {key: mean for key, mean in means.items() if isinstance(key, str)}
        return metrics, {key: mean for key, mean in means.items() if isinstance(key, int)}


def format_text(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(f"{x['role']}: {get_message_text(x)}" for x in text)


def format_json(record: object) -> str:
    """Return valid JSON: NaN and infinity become null, and an unserializable object becomes its type's name."""
    options: Row = {
        "skipkeys": True,
        "default": lambda value: value.tolist() if hasattr(value, "tolist") else type(value).__name__,
    }
    try:
        return json.dumps(record, allow_nan=False, **options)
    except ValueError:
        return json.dumps(json.loads(json.dumps(record, **options), parse_constant=lambda _: None))


class MetricLogger:
    """Owns the JSONL files, the printed lines, wandb, `history` and `evaluations`."""

    WARNING_WINDOW = 5  # steps
    MAX_WANDB_SAMPLES = 64

    def __init__(self, config: Config, directory: Path, rewards: RewardRunner) -> None:
        self.config = config
        self.directory = directory
        self.rewards = rewards
        self.history: list[Metrics] = []
        self.evaluations: list[Metrics] = []
        self.wandb_run: Any = None

    def open_logs(self, cleanup: ExitStack) -> tuple[list[Metrics], list[Metrics]]:
        """On rank 0, start wandb. Return the history and the evaluations from before a resume."""
        for name, records in zip(LOG_NAMES, (self.history, self.evaluations), strict=False):
            if (self.directory / name).exists():
                records += map(json.loads, (self.directory / name).read_text().splitlines())
        if self.config.report_to == "wandb":
            import wandb

            self.wandb_run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "rlkit"),
                name=self.config.run_name,
                id=read_metadata(self.directory / "run.json")["id"],
                resume="allow",
                dir=self.directory,
                config=export_options(self.config),
                settings=wandb.Settings(x_disable_meta=True),  # the metadata includes the unredacted command line
            )
            self.wandb_run.define_metric("*", step_metric="step")
            cleanup.push(lambda error_type, *_: self.wandb_run.finish(exit_code=int(error_type is not None)))
        return self.history, self.evaluations

    def track_steps(self, first_step: int, total_steps: int) -> Iterator[int]:
        with tqdm(
            total=total_steps, initial=first_step, disable=get_rank() > 0, unit="step", dynamic_ncols=True
        ) as bar:
            for step in range(first_step, total_steps):
                yield step
                bar.set_postfix(reward=self.history[-1]["reward"], refresh=False)
                bar.update()

    def log_step(self, step: int, total_steps: int, groups: list[Group], metrics: Metrics) -> None:
        self.history.append({"step": step} | metrics)
        self.append_records("metrics.jsonl", self.history[-1:])
        sample_records = self.log_samples("completions.jsonl", step, groups)
        if step % self.config.logging_steps == 0 or step == total_steps:
            self.report_metrics(self.history[-1], sample_records, sequence_number=2 * step)
        if not groups:
            log_message(f"The rollout function returned no groups at step {step}, so the gradient was zero.")
        elif step in (self.WARNING_WINDOW, total_steps) or step % 50 == 0:
            self.warn_about_recent_steps(groups)

    def log_evaluation(self, step: int, groups: list[Group], metrics: Metrics) -> None:
        self.log_samples("eval_completions.jsonl", step, groups)
        self.evaluations.append({"step": step} | {f"eval_{key}": value for key, value in metrics.items()})
        self.append_records("eval.jsonl", self.evaluations[-1:])
        self.report_metrics(self.evaluations[-1], [], sequence_number=2 * step + 1)

    def log_samples(self, file_name: str, step: int, groups: list[Group]) -> list[Row]:
        if not self.config.log_completions or get_rank() > 0:
            return []
        records = [
            {
                "step": step,
                "prompt": group.prompt.row.get("prompt", ""),
                "completion": self.rewards.decode_completion(group.prompt, sample),
                "prompt_ids": group.prompt.ids,
                "completion_ids": sample.ids,
                "reward": sample.reward,
                "advantage": sample.advantage,
                "scores": sample.scores,
                "finish_reason": sample.finish,
                **({"extras": sample.extras} if sample.extras else {}),
            }
            for group in groups
            for sample in group.samples
        ]
        self.append_records(file_name, records)
        return records

    def append_records(self, file_name: str, records: Sequence[Row]) -> None:
        if get_rank() == 0:
            with open(self.directory / file_name, "a", encoding="utf-8") as file:
                file.writelines(format_json(record) + "\n" for record in records)

    def report_metrics(self, metrics: Metrics, sample_records: list[Row], sequence_number: int) -> None:
        """Print a line, and send the metrics to wandb unless it received `sequence_number` before a resume."""
        values = [f"{key} {metrics[key]:.4g}" for key in PRINTED_METRICS if metrics.get(key) is not None]
        log_message(f"step {metrics['step']}: {', '.join(values)}")
        if self.wandb_run and sequence_number > read_metadata(self.directory / "run.json")["reported"]:
            update_run_metadata(self.directory, reported=sequence_number)
            cells = [
                [
                    format_text(record["prompt"]),
                    format_text(record["completion"]),
                    record["reward"],
                    record["advantage"],
                ]
                for record in sample_records[: self.MAX_WANDB_SAMPLES]
            ]
            table = sys.modules["wandb"].Table(["prompt", "completion", "reward", "advantage"], cells)
            self.wandb_run.log(metrics | ({"completions": table} if cells else {}))

    def warn_about_recent_steps(self, groups: list[Group]) -> None:
        recent = self.history[-self.WARNING_WINDOW :]
        constant_keys = [key for key in recent[-1] if all(metrics.get(key) == 1 for metrics in recent)]
        period = f"in the last {len(recent)} steps"
        if "completions/clipped_ratio" in constant_keys:
            log_message(f"All samples {period} were truncated. Raise max_completion_length, or set stop.")
        for key in constant_keys:
            if match := re.fullmatch("rewards/(.*)/unscored_fraction", key):
                log_message(f"The reward function {match[1]} returned None or NaN for every sample {period}.")
        has_advantage = any(sample.advantage for sample in list_samples(groups))
        if "frac_reward_zero_std" in constant_keys and self.rewards.is_required and not has_advantage:
            example = groups[0]
            prompt_tail = self.rewards.tokenizer.decode(example.prompt.ids[-100:])[-200:]
            completion = format_text(self.rewards.decode_completion(example.prompt, example.samples[0]))
            log_message(
                f"All advantages were 0 {period} (frac_reward_zero_std=1, reward={recent[-1]['reward']}). One prompt"
                f" ends with {prompt_tail!r}, and its completion is {completion!r:.500}. Reward functions see the"
                " completion without any prefill from the chat template. log_completions: true saves all samples."
            )


class StartPoint(NamedTuple):
    output_dir: Path
    checkpoint: Path | None
    start_time: datetime  # of the first run in a chain of resumes and forks


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only when it is complete."""
    paths = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in paths if (path / "state.json").exists()), key=lambda path: int(path.name[11:]))


def read_metadata(path: Path) -> Row:
    try:
        metadata = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise RunError(f"Cannot resume from {path.parent}: {error}") from None
    if metadata.get("format") not in range(1, FORMAT_VERSION + 1):
        raise RunError(f"{path} has format {metadata.get('format')}, expected at most {FORMAT_VERSION}. Upgrade rlkit.")
    return metadata


def update_run_metadata(directory: Path, **changes: object) -> None:
    path = directory / "run.json"
    metadata = read_metadata(path) if path.exists() else {"id": secrets.token_hex(8), "reported": -1}
    write_atomically(path, json.dumps(metadata | {"format": FORMAT_VERSION} | changes, indent=2))


def write_atomically(path: Path, text: str) -> None:
    staging_path = path.with_name(f".{path.name}.partial")
    staging_path.write_text(text, encoding="utf-8")
    fsync_paths(staging_path)
    staging_path.replace(path)


def fsync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def truncate_log(path: Path, max_size: int) -> None:
    """Truncate to the last complete line within `max_size` bytes. A failed write can leave a partial one."""
    size = min(path.stat().st_size, max_size)
    if size:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as contents:
            size = contents.rfind(b"\n") + 1
    os.truncate(path, size)


def export_options(config: Config) -> Row:
    options = config.model_dump(
        mode="json", exclude={"output_dir", "resume_from_checkpoint"}, fallback=get_function_name
    )
    return {key: redact_secrets(value) for key, value in options.items()}


def format_yaml_value(value: object) -> str:
    """JSON is valid YAML that quotes every string, so "no" stays a string. YAML requires these characters escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\\x7f-\\x9f\\u2028\\u2029\\ufeff\\ufffe\\uffff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def find_start_point(config: Config) -> StartPoint:
    """Choose the run directory and the checkpoint to start from, without writing anything."""
    label = re.sub(r"[^\w.-]+", "-", config.run_name or config.algorithm).strip(".")
    default_directory = f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    directory = Path(config.output_dir or default_directory).expanduser()
    if directory.exists() and not directory.is_dir():
        raise RunError(f"output_dir {directory} is a file.")
    latest = next(reversed(list_checkpoints(directory)), None)
    checkpoint = config.resume_from_checkpoint if isinstance(config.resume_from_checkpoint, Path) else None
    metadata = read_metadata(checkpoint / "state.json") if checkpoint else {}
    is_latest = checkpoint and latest and checkpoint.resolve() == latest.resolve()
    if (config.resume_from_checkpoint is True or is_latest) and (directory / "run.json").exists():
        metadata = read_metadata(directory / "run.json")
        if metadata["finished"] and not latest:
            raise RunError(f"The run in {directory} is finished and has no checkpoint. Choose another output_dir.")
        checkpoint = latest or (Path(metadata["forked_from"]) if metadata["forked_from"] else None)
    elif names := [path.name for path in directory.glob("[!.]*") if path.suffix not in (".log", ".out", ".err")]:
        advice = "Set resume_from_checkpoint: true, or choose another" if "run.json" in names else "Choose an empty one"
        raise RunError(f"output_dir {directory} contains another run or other files ({min(names)}). {advice}.")
    start_time = datetime.fromisoformat(metadata["start_time"]) if "start_time" in metadata else datetime.now()
    return StartPoint(directory, checkpoint, start_time)


def serialize_value(value: Any) -> str:
    """Return a string that depends on the contents of `value` and is the same in every process."""
    if isinstance(value, (str, int, float)):
        return repr(value)
    if isinstance(value, (dict, set, frozenset)):
        return f"{{{','.join(sorted(map(serialize_value, value.items() if isinstance(value, dict) else value)))}}}"
    if isinstance(value, (list, tuple)):
        return f"[{','.join(map(serialize_value, value))}]"
    if isinstance(value, Image.Image):
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    return serialize_value(value.tolist()) if hasattr(value, "tolist") else re.sub(r"0x[0-9a-f]{6,}", "", repr(value))


def compute_fingerprints(config: Config, model: Model, prompts: list[Prompt]) -> Row:
    """Return what a resume must match. The keys, and the bytes hashed for each, are part of the checkpoint format."""
    dataset_hash = xxhash.xxh3_64()
    structured_hash = xxhash.xxh3_64()  # of the columns that `dataset_hash` does not cover
    rendered_columns = {"prompt", config.dataset_prompt_column, *IMAGE_COLUMNS}
    for prompt in prompts:
        scalars = {key: x for key, x in prompt.row.items() if isinstance(x, (str, int, float)) and "image" not in key}
        dataset_hash.update(repr((prompt.ids, sorted(scalars.items()))).encode() + b"".join(prompt.images))
        other_keys = prompt.row.keys() - scalars.keys() - rendered_columns
        structured_hash.update(serialize_value({key: prompt.row[key] for key in other_keys}).encode())
    weights = [(name, x.detach()) for name, x in model.named_parameters() if "lora_A" not in name]
    model_checksums = checksums((name, weight.bfloat16()) for name, weight in weights)
    trainable_shapes = [(name, list(parameter.shape)) for name, parameter in get_trainable_parameters(model).items()]
    lora_alpha = model.active_peft_config.lora_alpha if has_adapter(model) else None
    return {
        "algorithm": config.algorithm,
        "model": xxhash.xxh3_64_hexdigest(repr(model_checksums).encode()),
        "adapter, or part of the model to train": xxhash.xxh3_64_hexdigest(
            repr((trainable_shapes, lora_alpha)).encode()
        ),
        "dataset": dataset_hash.hexdigest(),
        "dataset (list and dict columns)": structured_hash.hexdigest(),
        "seed": config.seed,
    }


def list_changed_fingerprints(fingerprints: Row, stored: Row) -> list[str]:
    return [key for key in stored if key in fingerprints and fingerprints[key] != stored[key]]


def get_start_progress(start: StartPoint, fingerprints: Row) -> tuple[int, int, Row]:
    """Return the initial step, position and `Run.state`. A resume must match all fingerprints, a fork the model's."""
    paths = [start.output_dir / "run.json"] if (start.output_dir / "run.json").exists() else []
    if start.checkpoint:
        paths.append(start.checkpoint / "state.json")
    for path in paths:
        changed_keys = list_changed_fingerprints(fingerprints, read_metadata(path)["identity"])
        for key in changed_keys:
            if path.name == "run.json" or "model" in key:
                raise RunError(f"Cannot resume from {path.parent}: that run had another {key}. Nothing was changed.")
    if not start.checkpoint:
        return 0, 0, {}
    state = read_metadata(paths[-1])
    if any(key.startswith("dataset") for key in changed_keys):
        return state["step"], 0, {}
    return state["step"], state["position"], state.get("run_state", {})


class Checkpointer:
    """Owns the run directory's lock and metadata, the checkpoints, and whether the weights match a completed step."""

    def __init__(
        self,
        config: Config,
        start: StartPoint,
        model: Model,
        fingerprints: Row,
        watchdog: Watchdog,
        saves_embeddings: bool,
    ) -> None:
        self.config = config
        self.start = start
        self.directory = start.output_dir
        self.processor_directory = start.output_dir / ".processor"
        self.shared_metadata = {"identity": fingerprints, "start_time": start.start_time.isoformat()}
        self.watchdog = watchdog
        self.saves_embeddings = saves_embeddings  # with an adapter
        self.is_reloadable = not has_adapter(model) and is_built_from_config(model, config.trust_remote_code)
        self.is_fork = start.checkpoint is not None and start.checkpoint.parent != self.directory
        progress = watchdog.run_on_rank_zero(partial(get_start_progress, start, fingerprints))
        self.step, self.position, self.run_state = progress
        self.saved_step = self.step
        self.last_save_time = time.monotonic()
        self.is_at_step_boundary = True
        self.save_lock = threading.RLock()  # the watchdog's thread may save too
        self.writer = ThreadPoolExecutor(1)
        self.pending_write: Future | None = None

    def check_total_steps(self, total_steps: int) -> None:
        if self.is_fork and total_steps <= self.step and self.config.max_steps != 0:
            raise RunError(
                f"{self.start.checkpoint} is at step {self.step}, which leaves nothing to train. Raise max_steps or"
                " num_train_epochs, or set max_steps: 0 to export its model."
            )
        model_step = self.get_saved_model_step()
        if model_step > max(total_steps, self.step):
            raise RunError(
                f"This run would end at step {max(total_steps, self.step)} and replace the model in {self.directory},"
                f" which is from step {model_step}. Nothing was changed. To evaluate that model, pass it as"
                " model_name_or_path with another output_dir."
            )

    def get_saved_model_step(self) -> int:
        metadata = read_metadata(self.directory / "run.json") if (self.directory / "run.json").exists() else {}
        log_path = self.directory / "metrics.jsonl"
        if metadata.get("finished") and "model_step" not in metadata and log_path.exists():  # format 1
            return max(map(int, re.findall(r'^\{"step": (\d+)', log_path.read_text(), re.MULTILINE)), default=0)
        return metadata.get("model_step", 0)

    def attach_optimizer(self, optimizer: MasterWeightOptimizer) -> None:
        """Restore `optimizer` from the start checkpoint, if any, and save it from now on."""
        self.optimizer = optimizer
        if not optimizer.policy.is_sharded:  # saving needs no other rank
            self.watchdog.save_before_exit = self.save_after_failure
        if self.start.checkpoint:
            load_checkpoint(self.start.checkpoint, optimizer, self.watchdog.report_progress)
            optimizer.copy_masters_to_model()
            log_message(f"Resuming from {self.start.checkpoint}.")

    def open_directory(self, hooks: Hooks, cleanup: ExitStack) -> None:
        """On rank 0, lock the directory and truncate the logs to the checkpoint, so that no step appears twice."""
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(filelock.FileLock(self.directory / ".lock", timeout=0))
        except filelock.Timeout:
            raise RunError(f"Another run is using {self.directory}.") from None
        checkpoint = self.start.checkpoint
        if self.config.output_dir and find_start_point(self.config).checkpoint != checkpoint:
            raise RunError(f"Another run wrote to {self.directory} while this one was starting.")
        options = export_options(self.config)
        update_run_metadata(
            self.directory,
            **self.shared_metadata,
            finished=False,
            model_step=self.get_saved_model_step(),
            parts={name: get_function_name(hook) for name, hook in hooks._asdict().items()},
            forked_from=str(checkpoint.resolve()) if checkpoint and self.is_fork else None,
            config_changes=self.list_config_changes(options),
        )
        log_sizes = read_metadata(checkpoint / "state.json")["logs"] if checkpoint and not self.is_fork else {}
        for path in self.list_logs():
            truncate_log(path, log_sizes.get(path.name, 0))
        lines = [f"{key}: {format_yaml_value(value)}\n" for key, value in options.items()]
        write_atomically(self.directory / "config.yaml", "".join(lines))
        # A tokenizer cannot be saved in the background while the main thread uses it.
        self.optimizer.policy.processor.save_pretrained(self.processor_directory)
        cleanup.callback(shutil.rmtree, self.processor_directory, ignore_errors=True)
        cleanup.callback(self.writer.shutdown)
        self.last_save_time = time.monotonic()

    def list_config_changes(self, options: Row) -> list[Row]:
        """Print the options that differ from config.yaml, and return them after those of earlier resumes."""
        if not (self.directory / "config.yaml").exists():
            return []
        changes = read_metadata(self.directory / "run.json").get("config_changes", [])
        previous_options = yaml.YAML(typ="safe", pure=True).load(self.directory / "config.yaml")
        for key, previous in previous_options.items():
            previous = redact_secrets(previous)
            if options.get(key, previous) != previous:
                log_message(f"{key} changes from {previous!r} to {options[key]!r} after step {self.step}.")
                changes.append({"step": self.step, "option": key, "previous": previous, "value": options[key]})
        return changes

    def restore_finished_flag(self) -> None:
        update_run_metadata(self.directory, finished=0 < self.step == self.get_saved_model_step())

    def list_logs(self) -> list[Path]:
        return [self.directory / name for name in LOG_NAMES if (self.directory / name).exists()]

    def begin_update(self, validate: Callable[[], None]) -> None:
        """Run `validate`. Before a step's first update, this is the last point at which a signal stops the step."""
        if self.is_at_step_boundary:
            self.watchdog.run_on_all_ranks(validate)
        else:
            validate()
        self.is_at_step_boundary = False

    def mark_step_complete(self, step: int, position: int, run_state: Row) -> None:
        self.run_state = copy_json_state(run_state)
        self.step = step
        self.position = position
        self.is_at_step_boundary = True

    def save_if_due(self, is_scheduled: bool) -> None:
        if self.pending_write and self.pending_write.done():
            self.wait_for_write()
        is_timed = self.config.save_strategy == "steps" and not self.config.save_steps
        is_overdue = is_timed and time.monotonic() > self.last_save_time + CHECKPOINT_INTERVAL_SECONDS
        if all_gather_objects(is_scheduled or is_overdue, self.watchdog.process_group)[0]:
            self.save_checkpoint(is_blocking=False)

    def save_after_failure(self) -> None:
        with self.save_lock:
            self.wait_for_write(is_superseded=True)
            if self.is_at_step_boundary and self.step > self.saved_step:
                self.save_checkpoint(is_blocking=True)
                log_message(
                    f"Saved {self.directory}/checkpoint-{self.step}. Continue with resume_from_checkpoint: true."
                )

    def wait_for_write(self, is_superseded: bool = False) -> None:
        """Raise the background write's error, or only print it if a later save will be attempted."""
        with self.watchdog.track_phase("checkpoint", "writing a checkpoint", SAVE_TIMEOUT):
            error = self.pending_write and self.pending_write.exception()
        self.pending_write = None
        if error and not is_superseded:
            raise error
        if error:
            log_message(str(error))

    @contextmanager
    def create_staging_directory(self, description: str) -> Iterator[Path]:
        """Yield an empty directory to fill and rename, so that a full disk or a kill damages nothing."""
        staging_directory = self.directory / ".partial"
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            yield staging_directory
        except (OSError, safetensors.SafetensorError) as error:
            latest = next(reversed(list_checkpoints(self.directory)), "none")
            raise RunError(
                f"Cannot write {description} to {self.directory}: {error}. Last checkpoint: {latest}."
            ) from None
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def save_checkpoint(self, is_blocking: bool) -> None:
        """Unless blocking, or short of host memory, copy the state to the host and write it in the background."""
        if self.step <= self.saved_step:
            return
        self.wait_for_write()
        self.saved_step = self.step  # a failed save is not repeated on the way out
        self.last_save_time = time.monotonic()
        with self.watchdog.track_phase("checkpoint", f"saving checkpoint-{self.step}", SAVE_TIMEOUT):
            metadata = {"format": FORMAT_VERSION, "step": self.step, "position": self.position, **self.shared_metadata}
            metadata |= {"run_state": self.run_state, "logs": {x.name: x.stat().st_size for x in self.list_logs()}}
            tensors = self.optimizer.get_state_dict()
            is_blocking |= sum(tensor.nbytes for tensor in tensors.values()) > get_available_host_bytes() / 2
            for name in self.optimizer.masters:  # the exported model has these
                if ".lora_" in name or self.is_reloadable:
                    del tensors[f"weights/{name}"]
            export = self.prepare_export()
            shards = iterate_host_shards(tensors)
            if get_rank() > 0:
                list(shards)  # takes part in the gathers
            elif is_blocking:
                self.write_checkpoint(metadata, export, shards)
            else:
                self.pending_write = self.writer.submit(self.write_checkpoint, metadata, export, list(shards))

    def write_checkpoint(
        self, metadata: Row, export: Callable[[Path], None], shards: Iterable[dict[str, Tensor]]
    ) -> None:
        name = f"checkpoint-{metadata['step']}"
        with self.create_staging_directory(name) as staging_directory:
            (staging_directory / "optimizer").mkdir()  # vLLM would load any top-level safetensors file
            for number, shard in enumerate(shards, 1):
                safetensors.torch.save_file(shard, staging_directory / f"optimizer/tensors-{number:06}.safetensors")
            export(staging_directory)
            (staging_directory / "state.json").write_text(json.dumps(metadata, indent=2))
            fsync_paths(*self.list_logs(), *staging_directory.rglob("*"), staging_directory)
            staging_directory.rename(self.directory / name)
            fsync_paths(self.directory)
            if self.config.save_total_limit:
                for checkpoint in list_checkpoints(self.directory)[: -self.config.save_total_limit]:
                    shutil.rmtree(checkpoint.rename(staging_directory))

    def prepare_export(self) -> Callable[[Path], None]:
        """Gather the weights, and return a function that writes them from any thread of rank 0."""
        model = self.optimizer.model
        tensors = get_named_weights(model) | self.optimizer.frozen_values | self.optimizer.masters
        if has_adapter(model):
            embeddings = (model.get_input_embeddings(), model.get_output_embeddings()) if self.saves_embeddings else ()
            names = [f"{name}.weight" for name, module in model.named_modules() if module in embeddings]
            tensors = self.optimizer.masters | {name: tensors[name] for name in names if name in tensors}
        state = {key: value for shard in iterate_host_shards(tensors) for key, value in shard.items()}
        return partial(export_model, model, self.processor_directory, state, self.saves_embeddings)

    def save_final_model(self) -> None:
        """Save the model before the last checkpoint, since the disk may have room for only the smaller of the two."""
        if self.config.max_steps == 0 and not self.is_fork:
            self.watchdog.run_on_rank_zero(self.restore_finished_flag)
            return
        self.wait_for_write(is_superseded=True)
        with self.watchdog.track_phase("model export", "saving the model", SAVE_TIMEOUT):
            self.watchdog.run_on_rank_zero(partial(self.write_model, self.prepare_export()))
        log_message(f"Saved the model in {self.directory}.")
        if self.config.save_strategy != "no":
            self.save_checkpoint(is_blocking=True)

    def write_model(self, export: Callable[[Path], None]) -> None:
        with self.create_staging_directory("the model") as staging_directory:
            export(staging_directory)
            fsync_paths(*staging_directory.rglob("*"))
            for path in sorted(staging_directory.iterdir(), key=lambda path: "config" in path.name):
                shutil.rmtree(self.directory / path.name, ignore_errors=True)
                path.replace(self.directory / path.name)
            update_run_metadata(self.directory, finished=True, model_step=self.step)


def is_built_from_config(model: Model, trust_remote_code: bool) -> bool:
    """Return whether `from_pretrained` can restore every parameter. A caller may have added or replaced modules."""
    with suppress(ValueError):
        meta_model = create_uninitialized_model(model.config, torch.float32, "meta", trust_remote_code)
        shapes = [{name: x.shape for name, x in module.named_parameters()} for module in (model, meta_model)]
        return type(model) is type(meta_model) and shapes[0] == shapes[1]
    return False


def get_available_host_bytes() -> int:
    """Include the cgroup limits that containers and Slurm set."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            for directory, name in itertools.product([path, *Path(path).parents], ["max", "limit_in_bytes"]):
                with suppress(OSError, ValueError):
                    limit = int(Path(f"/sys/fs/cgroup/{controllers}{directory}/memory.{name}").read_text())
                    limits.append(limit - psutil.Process().memory_info().rss)
    return min(limits)


def iterate_host_shards(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Gather the tensors on all ranks, and yield copies on rank 0's CPU, about 1 GiB at a time."""

    def copy_to_host(tensor: Tensor) -> Tensor:
        # Zeroing takes the page faults in this thread. Inside the copy, the CUDA driver would serialize them.
        return torch.zeros(tensor.shape, dtype=tensor.dtype).copy_(tensor)

    shard = {}
    with ThreadPoolExecutor(SNAPSHOT_THREADS) as pool:
        for number, (key, tensor) in enumerate(tensors.items(), 1):
            value = gather_full_tensor(tensor)
            if get_rank() == 0:
                shard[key] = value
                if number == len(tensors) or sum(value.nbytes for value in shard.values()) >= GIB:
                    yield dict(zip(shard, pool.map(copy_to_host, shard.values()), strict=True))
                    shard = {}


def export_model(
    model: Model, processor_directory: Path, state: dict[str, Tensor], saves_embeddings: bool, directory: Path
) -> None:
    """The trained weights are fp32, because rounding to bf16 can undo a run at a small learning rate."""
    options = {"save_embedding_layers": saves_embeddings} if has_adapter(model) else {}
    with mock.patch.object(dist, "barrier"):  # the other ranks do not call save_pretrained
        model.save_pretrained(directory, state_dict=state, **options)
    if not has_adapter(model):
        model_config = copy.deepcopy(model.config)
        model_config.update({"dtype": torch.float32})
        model_config.save_pretrained(directory)
    shutil.copytree(processor_directory, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)


def load_checkpoint(directory: Path, optimizer: MasterWeightOptimizer, progress: Progress) -> None:
    advice = "Delete that checkpoint to use the previous one."
    targets = optimizer.get_state_dict()
    try:
        for key, value in iterate_checkpoint_tensors(directory, optimizer.model):
            if (target := targets.pop(key, None)) is not None:
                target.copy_(distribute_like(target, value))
                progress()
            if not targets:
                break
    except (safetensors.SafetensorError, RunError) as error:
        raise RunError(f"{directory} is corrupt ({error}). {advice}") from None
    if targets:
        raise RunError(f"{directory} is missing the tensor {min(targets)}. {advice}")


def iterate_checkpoint_tensors(directory: Path, model: Model) -> Weights:
    """Yield tensors under the keys of `MasterWeightOptimizer.get_state_dict`. The first value of a key counts."""
    for path in sorted(directory.rglob("tensors-??????.safetensors")):  # in format 1, they include the weights
        yield from safetensors.torch.load_file(path).items()
    if (directory / "config.json").exists():  # transformers undoes the renaming and splitting of save_pretrained
        saved_model = load_weights(type(model), str(directory), dtype=torch.float32)
        yield from ((f"weights/{name}", parameter.detach()) for name, parameter in saved_model.named_parameters())
    for path in sorted(directory.rglob("*model*.safetensors")):  # an adapter
        for name, tensor in safetensors.torch.load_file(path).items():
            if has_adapter(model):
                name = re.sub(r"(\.lora_[AB])\.", rf"\1.{model.active_adapter}.", name)
            yield f"weights/{name}", tensor


# 15. Setup and CLI ####################################################################################################

type GeneratorKind = Literal["custom", "server", "vllm", "transformers"]

MAX_BATCH_SAMPLES = 2**20
STARTUP_TIMEOUT = 3600
GENERATOR_CLOSE_TIMEOUT = 120
DEFAULT_CPU_PACK_TOKENS = 2048


class Hooks(NamedTuple):
    rollout: RolloutFunction
    advantage: AdvantageFunction
    loss: LossFunction


class RunInputs(NamedTuple):
    """The arguments of `train` that replace what the config would load."""

    reward_funcs: object
    train_dataset: Iterable[Row] | None
    eval_dataset: Iterable[Row] | None
    model: Model | None
    processor: Processor | None
    generator: Generator | None


class RunData(NamedTuple):
    model_config: ModelConfig
    processor: Processor
    train_prompts: list[Prompt]
    eval_prompts: list[Prompt]
    shape: RolloutShape


class TrlKey(NamedTuple):
    """A TRL option that is not a field of `Config`."""

    kind: Literal["alias", "ignored", "refused"]
    alternative: str = ""  # the option that an alias sets, or what to use in place of a refused one
    neutral_value: object = None  # a refused option is accepted with this value


def define_trl_keys(names: str, *fields: Any) -> dict[str, TrlKey]:
    return dict.fromkeys(names.split(), TrlKey(*fields))


TRL_KEYS = {
    **define_trl_keys("dtype torch_dtype", "alias", "bf16"),
    **define_trl_keys("activation_checkpointing", "alias", "gradient_checkpointing"),
    **define_trl_keys("warmup_ratio", "alias", "warmup_steps"),
    **define_trl_keys(
        "attn_implementation gradient_checkpointing_kwargs activation_checkpointing_kwargs use_liger_kernel"
        " torch_compile tf32 log_level logging_strategy logging_first_step disable_tqdm num_completions_to_print"
        " do_train do_eval eval_on_start overwrite_output_dir remove_unused_columns dataloader_num_workers ddp_timeout"
        " ddp_find_unused_parameters ds3_gather_for_generation pad_to_multiple_of disable_dropout lora_task_type",
        "ignored",
    ),
    **define_trl_keys("push_to_hub hub_private_repo", "refused", "`hf upload` on output_dir afterwards", False),
    **define_trl_keys(
        "hub_model_id hub_strategy hub_revision hub_token", "refused", "`hf upload` on output_dir afterwards"
    ),
    **define_trl_keys("max_prompt_length", "refused", "vllm_max_model_length, which drops prompts and never truncates"),
    **define_trl_keys("max_new_tokens generation_kwargs", "refused", "max_completion_length and the sampling options"),
    **define_trl_keys("model_init_kwargs", "refused", "dtype, model_revision, trust_remote_code, or train's model="),
    **define_trl_keys("fp16", "refused", "bf16", False),
    **define_trl_keys("optim", "refused", "the adam_ options, or edit MasterWeightOptimizer", "adamw_torch(_fused)?"),
    **define_trl_keys("load_in_4bit load_in_8bit use_dora use_rslora", "refused", "plain LoRA with use_peft", False),
    **define_trl_keys("lora_dropout", "refused", "0, since dropout would make training off-policy", r"0(\.0*)?"),
    **define_trl_keys(
        "lora_modules_to_save lora_target_parameters", "refused", "lora_target_modules, or full training"
    ),
    **define_trl_keys(
        "delta top_entropy_quantile use_adaptive_entropy", "refused", "a loss function (docs/hacking.md)"
    ),
    **define_trl_keys("sync_ref_model", "refused", "a new run from the saved model", False),
    **define_trl_keys("vllm_importance_sampling_mode", "refused", "the default, token_truncate", "token_truncate"),
    **define_trl_keys("deepspeed fsdp fsdp_config", "refused", "an accelerate config from configs/accelerate/"),
    **define_trl_keys("max_tool_calling_iterations", "refused", "create_rollout in experiments/environments.py"),
    **define_trl_keys("dataset_streaming", "refused", "a sliced split, such as train[:100000]", False),
    **define_trl_keys("data_seed", "refused", "seed"),
}
TRL_SPELLINGS: dict[str, Row] = {
    "max_steps": {"-1": None},
    "top_k": {"-1": 0, "none": 0},
    "scale_rewards": {"false": "none", "true": "group"},
    "report_to": {"[]": None, "['wandb']": "wandb", "['none']": "none"},
    "lr_scheduler_kwargs": {"none": {}},
}


def validate_options(config_class: type[Config], given: object, validate: Callable[[object], Config]) -> Config:
    """Translate TRL's keys and spellings, validate the fields, then apply the algorithm's defaults."""
    if not isinstance(given, dict):
        return validate(given)
    trl_keys = [key for key in given if key in TRL_KEYS and key not in config_class.model_fields]
    options = {key: value for key, value in given.items() if key not in trl_keys}
    for key in options.keys() & TRL_SPELLINGS:
        options[key] = TRL_SPELLINGS[key].get(str(options[key]).lower(), options[key])
    refusals = []
    for key in (key for key in trl_keys if given[key] is not None):
        kind, alternative, neutral_value = TRL_KEYS[key]
        if kind == "alias":
            apply_alias(options, key, given[key])
        elif kind == "refused" and not re.fullmatch(str(neutral_value), str(given[key]), re.IGNORECASE):
            refusals.append(f"TRL's {key} is not supported. Use {alternative}")
    if refusals:
        raise ValueError("; ".join(refusals))
    if options.get("algorithm") == "online_dpo":
        options = {"num_generations": 2, "loss_type": "sigmoid", "beta": 0.1} | options
    config = validate(options)
    config._ignored_keys = [key for key in trl_keys if TRL_KEYS[key].kind != "alias"]
    check_option_conflicts(config)
    return config


def apply_alias(options: Row, key: str, value: object) -> None:
    target = TRL_KEYS[key].alternative
    if target == "bf16":
        name = str(value).removeprefix("torch.")
        if name not in ("auto", "bfloat16", "float32"):
            raise ValueError(f"{key} is auto, bfloat16 or float32, not {name}")
        if name == "auto" or name == "float32" and target in options:  # in TRL, float32 with bf16 is mixed precision
            return
        value = name == "bfloat16"
    if key == "warmup_ratio" and not 0 <= float(str(value)) < 1:
        raise ValueError("warmup_ratio is at least 0 and below 1")
    if key == "warmup_ratio" and 0 in (float(str(value)), float(options.get(target) or 0)):  # 0 means unset
        options[target] = float(str(value)) or options.get(target) or 0
        return
    if str(options.setdefault(target, value)).lower() != str(value).lower():
        raise ValueError(f"{key} contradicts {target}")


def check_option_conflicts(config: Config) -> None:
    """Run all checks of the options that need no I/O."""
    conflicts = list_training_conflicts(config) | list_runtime_conflicts(config)
    if messages := [message for message, is_conflict in conflicts.items() if is_conflict]:
        raise ValueError("; ".join(messages))


def format_changed_keys(config: Config, keys: str) -> str:
    return ", ".join(key for key in keys.split() if getattr(config, key) != Config.model_fields[key].default)


def list_training_conflicts(config: Config) -> dict[str, object]:
    is_dpo = config.algorithm == "online_dpo"
    grpo_keys = "epsilon epsilon_high scale_rewards importance_sampling_level mask_truncated_completions max_staleness"
    grpo_keys = format_changed_keys(config, f"{grpo_keys} entropy_coef")
    rollout_keys = "steps_per_generation generation_batch_size"
    split_keys = format_changed_keys(config, f"num_mini_batches {rollout_keys}")
    batch_keys = format_changed_keys(config, f"per_device_train_batch_size gradient_accumulation_steps {rollout_keys}")
    lora_keys = format_changed_keys(config, "lora_r lora_alpha lora_target_modules")
    sample_count = get_prompts_per_step(config) * config.num_generations
    scheduler_keys = [["min_lr"], ["min_lr_rate"]] if config.lr_scheduler_type == "cosine_with_min_lr" else [[]]
    return {
        f"{config.algorithm} has no loss_type {config.loss_type}": is_dpo != (config.loss_type in ("sigmoid", "ipo")),
        "online_dpo requires beta > 0": is_dpo and not config.beta,
        "online_dpo requires num_generations >= 2": is_dpo and config.num_generations < 2,
        f"online_dpo does not use {grpo_keys or split_keys}": is_dpo and (grpo_keys or split_keys),
        f"set only one of {split_keys}": "," in split_keys,
        f"set prompts_per_step or {batch_keys}, not both": config.prompts_per_step and batch_keys,
        f"num_mini_batches exceeds the {sample_count} samples of a step": config.num_mini_batches > sample_count,
        f"prompts_per_step x num_generations is at most {MAX_BATCH_SAMPLES}": sample_count > MAX_BATCH_SAMPLES,
        f"{lora_keys} requires use_peft: true": lora_keys and not config.use_peft,
        "lr_scheduler_kwargs has either min_lr or min_lr_rate with cosine_with_min_lr, and is empty otherwise": (
            list(config.lr_scheduler_kwargs) not in scheduler_keys
        ),
    }


def list_runtime_conflicts(config: Config) -> dict[str, object]:
    server_keys = format_changed_keys(config, "vllm_server_base_url vllm_server_host vllm_server_port")
    planned_keys = {"enable_sleep_mode", "gpu_memory_utilization", "tensor_parallel_size"}
    planned_keys &= config.vllm_engine_kwargs.keys()
    sampling = create_sampling(config)
    is_inexact = sampling.regex or sampling.logprob_temperature != config.temperature
    is_eval_too_large = get_eval_batch_size(config) * config.num_generations_eval > MAX_BATCH_SAMPLES
    return {
        f"per_device_eval_batch_size x num_generations_eval is at most {MAX_BATCH_SAMPLES}": is_eval_too_large,
        f"set vllm_{min(planned_keys, default='')} directly, not in vllm_engine_kwargs": planned_keys,
        "max_staleness excludes overlap_rewards": config.max_staleness and config.overlap_rewards,
        "max_staleness excludes vllm_enable_sleep_mode": config.max_staleness and config.vllm_enable_sleep_mode,
        "max_staleness allows no regex, and filters only at temperature 1": config.max_staleness and is_inexact,
        "vllm_mode: server contradicts use_vllm: false": config.vllm_mode == "server" and config.use_vllm is False,
        f"{server_keys} requires vllm_mode: server": server_keys and "vllm_mode" not in config.model_fields_set,
        "put secrets in RLKIT_API_KEY, not in vllm_server_base_url": "@" in (config.vllm_server_base_url or ""),
        "resume_from_checkpoint requires output_dir": config.resume_from_checkpoint is True and not config.output_dir,
        "eval_steps requires eval_strategy: steps": config.eval_steps and config.eval_strategy == "epoch",
        "a stop string is empty": "" in config.stop,
    }


def create_sampling(config: Config) -> Sampling:
    options = config.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop"})
    regex = config.vllm_structured_outputs_regex
    return Sampling(config.num_generations, config.max_completion_length, regex=regex, **options)


def get_prompts_per_step(config: Config) -> int:
    multiplier = config.steps_per_generation or config.gradient_accumulation_steps
    if not (config.generation_batch_size or config.per_device_train_batch_size or multiplier):
        return config.prompts_per_step or 8
    size = (
        config.generation_batch_size or (config.per_device_train_batch_size or 8) * (multiplier or 1) * get_world_size()
    )
    return math.ceil(size / config.num_generations) if config.algorithm == "grpo" else size


def get_mini_batch_count(config: Config) -> int:
    if not (config.steps_per_generation or config.generation_batch_size):
        return config.num_mini_batches
    device_batches = (config.per_device_train_batch_size or 8) * get_world_size()
    rollout_size = config.generation_batch_size or device_batches * (config.steps_per_generation or 1)
    update_size = device_batches * (config.gradient_accumulation_steps or 1)
    if rollout_size % update_size:
        raise RunError(
            f"steps_per_generation or generation_batch_size gives rollouts of {rollout_size} samples, which is not a"
            f" multiple of the {update_size} in an optimizer step. Use prompts_per_step and num_mini_batches."
        )
    return rollout_size // update_size


def get_eval_batch_size(config: Config) -> int:
    return config.per_device_eval_batch_size or 256


def count_total_steps(config: Config, prompt_count: int, step: int, position: int) -> int:
    """Count from the prompts that remain, since a resumed run may have another batch size."""
    if config.max_steps is not None:
        return config.max_steps
    return step + max(0, math.ceil((config.num_train_epochs * prompt_count - position) / get_prompts_per_step(config)))


def check_hooks(config: Config, hooks: Hooks, reward_functions: dict[str, RewardFunction]) -> None:
    if config._ignored_keys:
        log_message(f"These TRL options have no effect in rlkit: {', '.join(config._ignored_keys)}.")
    if getattr(hooks.loss, "needs_reward", True):
        if hooks.rollout is sample_and_score and not (reward_functions or config.reward_model_name_or_path):
            raise RunError("There is no reward. Set reward_funcs (file.py:name) or reward_model_name_or_path.")
        if config.num_generations == 1 and hooks.advantage is group_advantages and config.max_steps != 0:
            raise RunError(
                "With num_generations: 1, every group-relative advantage is 0. Raise it, or pass advantage=."
            )
    if config.algorithm == "online_dpo" and hooks.advantage is not group_advantages:
        raise RunError("The advantage function is used only by GRPO. online_dpo ranks samples by their reward.")
    update_count = config.num_iterations * get_mini_batch_count(config)
    is_clipping_set = config.epsilon != 0.2 or config.epsilon_high or config.importance_sampling_level == "sequence"
    if update_count > 1:
        log_message(
            f"A step has {update_count} optimizer updates. max_steps and the schedules count steps, unlike TRL."
        )
    elif is_clipping_set and hooks.loss is grpo_loss:
        log_message(
            "epsilon, epsilon_high and importance_sampling_level have no effect, because the ratio is 1 in a step's"
            " only update. Set num_mini_batches or num_iterations above 1."
        )
    if config.overlap_rewards and hooks.rollout is not sample_and_score:
        log_message("overlap_rewards has an effect only where the rollout function calls rlkit.sample_and_score.")
    if config.max_staleness and hooks.rollout is not sample_and_score:
        raise RunError("max_staleness requires the default rollout.")


def select_generator_kind(config: Config, inputs: RunInputs, device: torch.device) -> GeneratorKind:
    kind: GeneratorKind = "transformers"
    if inputs.generator is not None:
        kind = "custom"
    elif config.vllm_mode == "server":
        kind = "server"
    elif config.use_vllm or config.use_vllm is None and device.type == "cuda":
        check_engine_options({"load_format": "dummy"} | config.vllm_engine_kwargs)
        require_vllm()
        return "vllm"
    if kind == "transformers" and config.vllm_structured_outputs_regex:
        raise RunError("vllm_structured_outputs_regex requires vLLM. Set use_vllm: true.")
    if config.vllm_tensor_parallel_size > 1:
        raise RunError("vllm_tensor_parallel_size applies to colocated vLLM. A server has --tensor_parallel_size.")
    for key in ("vllm_engine_kwargs", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"):
        if getattr(config, key):
            log_message(f"Ignoring {key}, because vLLM does not run in this process.")
    return kind


def load_data(
    config: Config, hooks: Hooks, inputs: RunInputs, reward_columns: RewardColumns, date: datetime, watchdog: Watchdog
) -> RunData:
    """Load the model's config and processor, without its weights, and tokenize the splits."""
    splits = load_splits(config, inputs, reward_columns, may_have_extras=hooks.rollout is not sample_and_score)
    model_config = inputs.model.config if inputs.model else None
    processor = inputs.processor
    if model_config is None or processor is None:
        name = config.model_name_or_path or getattr(inputs.model, "name_or_path", "")
        if not name:
            raise RunError("There is no model. Set model_name_or_path, or pass both model and processing_class.")
        loaded_config, loaded_processor = load_config_and_processor(
            name, config.trust_remote_code, config.model_revision, config.processor_kwargs
        )
        model_config = model_config or loaded_config
        processor = processor or loaded_processor
    if inputs.processor and config.processor_kwargs:
        raise RunError("processor_kwargs cannot apply to processing_class. Pass them when you load it.")
    if template := config.chat_template:
        processor.chat_template = (
            template if re.search("{{|{%", template) else Path(template).expanduser().read_text("utf-8-sig")
        )
    if getattr(model_config, "quantization_config", None):
        raise RunError(
            f"{model_config.name_or_path} is quantized, so it cannot be updated exactly. Use full precision."
        )
    context_length = get_context_length(model_config, config.vllm_max_model_length)
    prompts = [create_prompts(x, processor, config, context_length, date, watchdog.report_progress) for x in splits]
    train_prompts = prompts[0]
    eval_prompts = prompts[1] if len(prompts) > 1 else []
    first_prompt = (train_prompts or eval_prompts)[0]
    text = first_prompt.text or get_tokenizer(processor).decode(first_prompt.ids)
    log_message(
        f"The first prompt, as the model sees it:\n{text if len(text) < 2000 else f'{text[:1000]} ... {text[-1000:]}'}"
    )
    shape = get_rollout_shape(config, train_prompts, eval_prompts, context_length, hooks)
    return RunData(model_config, processor, train_prompts, eval_prompts, shape)


def connect_to_server(config: Config, data: RunData, dtype: torch.dtype, watchdog: Watchdog) -> Generator:
    host = config.vllm_server_host.strip("[]")
    url = config.vllm_server_base_url or f"http://{f'[{host}]' if ':' in host else host}:{config.vllm_server_port}"
    if not re.fullmatch(r"https?://(\[[^]]+\]|[^/:?#\s]+)(:\d{1,5})?(/[^?#\s]*)?", url):
        raise RunError(f"'{url}' is not a server URL such as http://node1:8000 or https://example.org/rlkit.")
    client = HttpGenerator(url, config.vllm_server_timeout, watchdog.report_progress, config.vllm_server_allow_http)
    description = describe_model(data.model_config, data.processor, dtype)
    lengths = (data.shape.max_prompt_length, config.max_completion_length)
    watchdog.run_on_rank_zero(partial(client.check_server, data.model_config.name_or_path, description, *lengths), True)
    return client if get_rank() == 0 else IdleGenerator()


def prepare_model(
    config: Config, inputs: RunInputs, model_config: ModelConfig, device: torch.device, watchdog: Watchdog
) -> tuple[Model, bool]:
    """Return the model to train, and whether its saved adapter must include the embeddings."""
    dtype = select_dtype(config.bf16, device)
    model = inputs.model or load_model(config, model_config, dtype)
    may_differ_from_base = has_adapter(model) or config.use_peft and inputs.model is not None
    saves_embeddings = may_differ_from_base and has_modified_embeddings(model, config, dtype)
    if config.use_peft and has_adapter(model):
        log_message("Continuing the model's own adapter. The lora_ options are not used.")
    elif config.use_peft:
        model = add_lora_adapter(model, config)
    if has_adapter(model):
        validate_adapter(model)
        for name, parameter in model.named_parameters():
            if "lora_A" in name and get_world_size() > 1:  # a caller's adapter has different random values per rank
                dist.broadcast(parameter.data, 0, watchdog.process_group)
    if not get_trainable_parameters(model):
        raise RunError("No parameter of the model requires a gradient. Load an adapter with is_trainable=True.")
    return model, saves_embeddings


def create_checkpointer(
    config: Config, start: StartPoint, model: Model, data: RunData, watchdog: Watchdog, saves_embeddings: bool
) -> Checkpointer:
    fingerprints = compute_fingerprints(config, model, data.train_prompts)
    for other_fingerprints in all_gather_objects(fingerprints, watchdog.process_group):
        for key in list_changed_fingerprints(fingerprints, other_fingerprints):
            raise RunError(f"The ranks differ in their {key}. Seed any code that builds it.")
    return Checkpointer(config, start, model, fingerprints, watchdog, saves_embeddings)


def load_frozen_policy(
    config: Config, data: RunData, device: torch.device, watchdog: Watchdog, cleanup: ExitStack, name: str
) -> Policy:
    """Load an unsharded model that scores the policy's packs, and so must tokenize identically."""
    model_config, processor = load_config_and_processor(name, config.trust_remote_code, None, config.processor_kwargs)
    if get_tokenizer(processor).get_vocab() != get_tokenizer(data.processor).get_vocab():
        raise RunError(f"The frozen model {name} has another vocabulary than {data.model_config.name_or_path}.")
    model = load_model(
        config.model_copy(update={"model_name_or_path": name, "model_revision": None}),
        model_config,
        select_dtype(config.bf16, device),
    )
    policy = Policy(model.requires_grad_(False), processor, config, device, watchdog.report_progress)
    cast_model(model, policy.dtype, device)
    if image_prompt := next((prompt for prompt in data.train_prompts if prompt.images), None):
        if (
            not is_vision_model(model_config)
            or process_images(processor, [image_prompt])["input_ids"][0].tolist() != image_prompt.ids
        ):
            raise RunError(f"The frozen model {name} does not expand images to the same tokens as the policy.")
        policy.layout = "padded"  # a pack's image inputs come from the policy's processor
    else:
        policy.select_layout(data.train_prompts or data.eval_prompts, watchdog.process_group, cleanup)
    return policy


def measure_gpu_memory(policy: Policy, generator: Generator | None, watchdog: Watchdog) -> tuple[int, int]:
    """Return the free and total bytes, as the minimum over ranks, since all must split a step into the same packs."""
    if get_world_size() > 1:
        dist.all_reduce(torch.zeros(1, device=policy.device))  # NCCL allocates its buffers in the first collective
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    free_bytes += sum(parameter.nbytes for parameter in policy.parameters() if parameter.is_cuda)
    weight_bytes = policy.dtype.itemsize * policy.base.num_parameters()
    if isinstance(generator, HttpGenerator) and weight_bytes < free_bytes / 12:
        generator.weights_device = policy.device  # computing patches is much faster on the GPU
        free_bytes -= weight_bytes
    return min(all_gather_objects((free_bytes, total_bytes), watchdog.process_group))


def set_up_training(
    model: Model,
    policy: Policy,
    frozen_policies: Iterable[Policy],
    config: Config,
    data: RunData,
    generator: Generator | None,
    watchdog: Watchdog,
    cleanup: ExitStack,
) -> tuple[MasterWeightOptimizer, MemoryPlan]:
    """Move, compile and shard the model, and create its optimizer. `generator` is None if vLLM will be colocated."""
    is_gpu = policy.device.type == "cuda"
    memory = measure_gpu_memory(policy, generator, watchdog) if is_gpu else (0, 0)

    def create_plan() -> MemoryPlan:
        if not is_gpu:
            return MemoryPlan(config.micro_batch_tokens or DEFAULT_CPU_PACK_TOKENS, bool(config.gradient_checkpointing))
        has_images = any(prompt.images for prompt in data.train_prompts)
        estimate, *frozen_estimates = [
            estimate_memory(x.base, config, x.dtype, x.layout, x.get_attention_tiles() is not None, has_images)
            for x in (policy, *frozen_policies)
        ]
        # Frozen models' weights are already on the GPU, and their activations never coexist with the policy's.
        for frozen in frozen_estimates:
            estimate = estimate._replace(
                token=max(estimate.token, frozen.checkpointed_token),
                checkpointed_token=max(estimate.checkpointed_token, frozen.checkpointed_token),
            )
        return plan_memory(estimate, config, data.shape, *memory, is_colocated=generator is None)

    create_plan()  # raises before moving a model that cannot fit
    original_values = cast_model(model, policy.dtype, None if is_fsdp_enabled() else policy.device)
    policy.select_layout(data.train_prompts or data.eval_prompts, watchdog.process_group, cleanup)
    plan = create_plan()
    if is_gpu:
        log_message(f"Memory plan: {plan}.")
    policy.apply_memory_plan(plan, cleanup)
    for frozen_policy in frozen_policies:
        frozen_policy.apply_memory_plan(plan._replace(checkpoint_activations=False), cleanup)
    if is_fsdp_enabled():
        policy.shard_parameters()
    optimizer = MasterWeightOptimizer(model, policy, original_values, config)
    cleanup.callback(optimizer.close)
    return optimizer, plan


def start_vllm(
    config: Config, inputs: RunInputs, data: RunData, policy: Policy, plan: MemoryPlan, cleanup: ExitStack
) -> Generator:
    """Start the engine with dummy weights. It receives the real ones in the first weight sync."""
    directory = data.model_config.name_or_path
    is_customized = inputs.model or inputs.processor or config.processor_kwargs or config.model_revision
    if is_customized or directory != config.model_name_or_path:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory())  # no directory has both config and tokenizer
        policy.base.config.architectures = [type(policy.base).__name__]
        policy.base.config.save_pretrained(directory)
        data.processor.save_pretrained(directory)
    shape = data.shape
    options: Row = {
        "load_format": "dummy",
        "trust_remote_code": config.trust_remote_code,
        "tensor_parallel_size": config.vllm_tensor_parallel_size,
        "max_model_len": shape.engine_context_length,
        "max_num_seqs": min(MAX_ENGINE_SEQUENCES, max(64, math.prod(shape.train_batch), math.prod(shape.eval_batch))),
        "max_num_batched_tokens": 8192,
        "enable_sleep_mode": plan.sleep,
        "kv_cache_memory_bytes": plan.cache_bytes or GIB,
    }
    if plan.cache_bytes and "linear_attention" in (vars(policy.text_config).get("layer_types") or []):
        # vLLM refuses to start with fewer recurrent state blocks than max_num_seqs.
        _, sample_bytes = estimate_cache_bytes(
            policy.text_config, policy.dtype.itemsize, options["tensor_parallel_size"]
        )
        options["max_num_seqs"] = min(options["max_num_seqs"], max(1, int(plan.cache_bytes / sample_bytes)))
    if is_vision_model(data.model_config):
        options["limit_mm_per_prompt"] = {"image": max(1, shape.max_image_count), "video": 0, "audio": 0}
    if policy.device.type == "cuda":
        torch.cuda.empty_cache()
        options["gpu_memory_utilization"] = plan.engine_bytes / torch.cuda.mem_get_info()[1]
        if config.vllm_gpu_memory_utilization:
            del options["kv_cache_memory_bytes"]
    generator = VllmGenerator(directory, policy.dtype, **options | config.vllm_engine_kwargs)
    cleanup.callback(close_generator, generator)
    generator.report_capacity(shape)
    return generator if config.vllm_tensor_parallel_size == 1 else TensorParallelGenerator(generator, policy.progress)


def close_generator(generator: Generator) -> None:
    faulthandler.dump_traceback_later(GENERATOR_CLOSE_TIMEOUT, file=2, exit=True)  # a stalled engine may never close
    try:
        generator.close()
    finally:
        faulthandler.cancel_dump_traceback_later()


def create_generator(
    kind: GeneratorKind, config: Config, inputs: RunInputs, data: RunData, device: torch.device, watchdog: Watchdog
) -> Generator | None:
    """Return None for colocated vLLM, which starts after the memory plan."""
    dtype = select_dtype(config.bf16, device)
    if inputs.generator is not None:
        return CustomGenerator(inputs.generator)
    if kind == "server":
        return connect_to_server(config, data, dtype, watchdog)
    if kind == "transformers":
        model = create_uninitialized_model(data.model_config, dtype, device, config.trust_remote_code)
        return TransformersGenerator(model, data.processor)
    return None


def create_reward_runner(
    functions: dict[str, RewardFunction],
    config: Config,
    hooks: Hooks,
    policy: Policy,
    sampling: Sampling,
    watchdog: Watchdog,
) -> RewardRunner:
    if config.reward_model_name_or_path:
        reward_model = load_reward_model(config, policy.device, policy.dtype, watchdog.report_progress)
        add_reward_function(functions, "reward_model", reward_model)
    is_required = getattr(hooks.loss, "needs_reward", True)
    return RewardRunner(functions, config, get_tokenizer(policy.processor), sampling.stop_ids, watchdog, is_required)


def create_run(
    config: Config, hooks: Hooks, inputs: RunInputs, device: torch.device, watchdog: Watchdog, cleanup: ExitStack
) -> Run:
    """Build the components, cheapest checks first, so that weights load only if everything else is valid."""
    track_phase = partial(watchdog.track_phase, min_timeout=STARTUP_TIMEOUT)
    generator_cleanup = cleanup.enter_context(ExitStack())  # closes after the optimizer, so that vLLM can wake
    with track_phase("data loading"):
        reward_functions = load_reward_functions(config, inputs.reward_funcs)
        check_hooks(config, hooks, reward_functions)
        generator_kind = select_generator_kind(config, inputs, device)
        start = watchdog.run_on_rank_zero(partial(find_start_point, config))
        data = load_data(config, hooks, inputs, list_reward_columns(reward_functions), start.start_time, watchdog)
    with track_phase("model loading"):
        if generator := create_generator(generator_kind, config, inputs, data, device, watchdog):
            generator_cleanup.callback(close_generator, generator)
        model, saves_embeddings = prepare_model(config, inputs, data.model_config, device, watchdog)
        checkpointer = create_checkpointer(config, start, model, data, watchdog, saves_embeddings)
        total_steps = count_total_steps(config, len(data.train_prompts), checkpointer.step, checkpointer.position)
        watchdog.run_on_rank_zero(partial(checkpointer.check_total_steps, total_steps))
        sampling = replace(create_sampling(config), stop_ids=get_eos_ids(data.processor, model.generation_config))
        needs_entropy = bool(config.entropy_coef) or getattr(hooks.loss, "needs_entropy", False)
        policy = Policy(model, data.processor, config, device, watchdog.report_progress, needs_entropy)
        rewards = create_reward_runner(reward_functions, config, hooks, policy, sampling, watchdog)
        cleanup.callback(rewards.close)
        load_frozen = partial(load_frozen_policy, config, data, device, watchdog, cleanup)
        frozen = {key: load_frozen(name) for key, name in config.frozen_models.items()}
        cleanup.callback(frozen.clear)
        optimizer, plan = set_up_training(model, policy, frozen.values(), config, data, generator, watchdog, cleanup)
    with track_phase("checkpoint loading"):
        checkpointer.attach_optimizer(optimizer)
    with track_phase("engine start-up"):
        generator = generator or start_vllm(config, inputs, data, policy, plan, generator_cleanup)
        logger = MetricLogger(config, start.output_dir, rewards)
        watchdog.run_on_rank_zero(partial(checkpointer.open_directory, hooks, cleanup))
        logger.history, logger.evaluations = watchdog.run_on_rank_zero(partial(logger.open_logs, cleanup))
    # fmt: off
    return Run(
        config=config, sampling=sampling, train_prompts=data.train_prompts, eval_prompts=data.eval_prompts,
        prompts_per_step=get_prompts_per_step(config), total_steps=total_steps, model=model, processor=data.processor,
        output_dir=start.output_dir, history=logger.history, evaluations=logger.evaluations,
        log_metric=rewards.log_metric, **hooks._asdict(), policy=policy, optimizer=optimizer, generator=generator,
        weight_sync=WeightSync(policy, generator, config, watchdog), rewards=rewards, logger=logger,
        checkpointer=checkpointer, watchdog=watchdog, step=checkpointer.step, position=checkpointer.position,
        state=copy_json_state(checkpointer.run_state), frozen_policies=frozen, start_time=start.start_time,
    )
    # fmt: on


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Imports and prompts create millions of long-lived objects, which the collector would scan repeatedly."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def open_run(config: Config, hooks: Hooks, inputs: RunInputs) -> Iterator[Run]:
    """Yield a monitored run. On failure, save a checkpoint. In every case, release everything but the model."""
    has_eval_data = config.eval_dataset_name or inputs.eval_dataset is not None
    if config.max_steps == 0 and has_eval_data and "eval_strategy" not in config.model_fields_set:
        config = config.model_copy(update={"eval_strategy": "steps"})
    with ExitStack() as cleanup:
        cleanup.callback(torch.cuda.empty_cache)
        cleanup.callback(gc.collect)
        device = init_distributed(config, cleanup)
        watchdog = Watchdog(config.stall_timeout)
        with watchdog.monitor():
            with raise_gc_threshold():
                run = create_run(config, hooks, inputs, device, watchdog, cleanup)
            try:
                yield run
            except BaseException as error:
                needs_other_ranks = run.policy.is_sharded and get_world_size() > 1
                if watchdog.state is RunState.FAILURE_SYNCHRONIZED or not needs_other_ranks:
                    run.checkpointer.save_after_failure()
                # A notebook keeps the last traceback, and with it every tensor that its frames refer to.
                watchdog.save_before_exit = lambda: None
                vars(run).clear()
                if isinstance(error, (KeyboardInterrupt, torch.OutOfMemoryError)):
                    traceback.clear_frames(error.__traceback__)
                if isinstance(error, SystemExit):
                    raise RunError(f"Training ended early, because a hook raised {error!r}.") from error
                if isinstance(error, RuntimeError) and "can't allocate memory" in str(error):
                    raise RunError("Out of CPU memory. Lower micro_batch_tokens or vllm_max_model_length.") from None
                raise


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), list(candidates), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def parse_yaml_options(text: str, source: str) -> Row:
    """Top-level scalars stay strings (007, 1e-6) until their option's type parses them. Nested ones get YAML types."""
    parser = yaml.YAML(typ="safe", pure=True)

    def retag_scalars(node: Any, depth: int) -> yaml.Node:
        node = copy.copy(node)  # an alias shares its node
        if isinstance(node, yaml.MappingNode):
            parser.constructor.flatten_mapping(node)  # expands <<
            for key, value in node.value:
                name, *remainder = re.split("[:=]", str(key.value))
                if remainder and not key.style and value.value == "":
                    raise RunError(f"{source} gives no value for '{name}'. Write `{name}: value`, with the space.")
            node.value = [(key, retag_scalars(value, depth + 1)) for key, value in node.value]
            node.merge = node.merge and node.value[: len(node.merge)]
        elif isinstance(node, yaml.SequenceNode):
            node.value = [retag_scalars(item, depth) for item in node.value]
        elif depth == 1 and not node.tag.endswith(":null"):
            node.tag = "tag:yaml.org,2002:str"
        elif depth > 1 and not node.style and node.value.lower() in ("yes", "no", "on", "off"):
            node.tag = "tag:yaml.org,2002:bool"
        return node

    try:
        document = parser.compose(text)
        options = parser.constructor.construct_document(retag_scalars(document, 0)) if document else None
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a secret
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        problem = str(getattr(error, "problem", "unreadable character")).partition(" with value")[0]
        raise RunError(f"{source} is not valid YAML: {problem}, line {line}.") from None
    if not isinstance(options, dict | None):
        raise RunError(f"{source} is not valid YAML for options: expected lines of `key: value`.")
    return {str(key): value for key, value in (options or {}).items()}


def read_config_file(name: str) -> Row:
    path = Path(name) if Path(name).exists() else Path("configs", name)
    if not path.is_file():
        raise RunError(f"The config file {name} is neither in the working directory nor in configs/.")
    try:
        return parse_yaml_options(path.read_text(encoding="utf-8-sig"), name)
    except UnicodeError as error:
        raise RunError(f"{name} is not valid UTF-8: {error}") from None


def parse_flag(key: str, words: list[str], schema: Row) -> object:
    """Convert one occurrence of a flag, given its option's JSON schema."""
    types = {option.get("type") for option in schema.get("anyOf", [schema])}
    text = " ".join(words)
    if not words:
        if schema and "boolean" not in types:
            raise RunError(f"--{key} requires a value.")
        return True
    is_yaml_list = "array" in types and re.fullmatch(r"\[.*\]", text, re.DOTALL)
    if is_yaml_list and key == "stop" and not re.match(r"\[\s*[\"'\]]", text):  # a stop string such as [END]
        if "," in text:
            raise RunError(f"--stop {text} is ambiguous. Give each stop string as one word, or quote them in the list.")
        return words
    if text == "null" or "object" in types or is_yaml_list:
        return parse_yaml_options(f"value: {text}", f"--{key}")["value"]
    return words if "array" in types else text


def parse_args[T: Config](argv: Sequence[str] | None = None, config_class: type[T] = Config) -> T:  # type: ignore[assignment]
    """Read --config and the flags. A repeated list or map flag accumulates; otherwise the last one is used."""
    parser = argparse.ArgumentParser("rlkit", "%(prog)s [--config FILE] [--key value ...]", allow_abbrev=False)
    parser.add_argument("--config", metavar="FILE", action="append", help="YAML file, here or in configs/. Flags win.")
    for key, info in config_class.model_fields.items():
        names = dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"])
        default = "" if info.is_required() or info.default in (None, [], {}) else f" [{info.default}]"
        description = f"{info.description or ''}{default}".replace("%", "%%")
        parser.add_argument(*names, nargs="*", action="append", metavar="X", help=description)
    for key in sorted(TRL_KEYS.keys() - config_class.model_fields.keys()):
        parser.add_argument(
            *{f"--{key}", f"--{key.replace('_', '-')}"}, dest=key, nargs="*", action="append", help=argparse.SUPPRESS
        )
    arguments, unknown_words = parser.parse_known_args(argv)
    if unknown_words and not unknown_words[0].startswith("--"):
        raise RunError(f"Unexpected argument '{unknown_words[0]}'. A config file follows --config.")
    flags: Row = {word[2:].split("=")[0].replace("-", "_"): [[]] for word in unknown_words if word.startswith("--")}
    flags |= {key: occurrences for key, occurrences in vars(arguments).items() if occurrences and key != "config"}
    options: Row = {}
    for name in arguments.config or ():
        options |= read_config_file(name)
    schemas = config_class.model_json_schema()["properties"]
    for key, occurrences in flags.items():
        values: list = [parse_flag(key, words, schemas.get(key, {})) for words in occurrences]
        options[key] = values[-1]
        if all(isinstance(value, list) for value in values):
            options[key] = list(itertools.chain(*values))
        elif all(isinstance(value, dict) for value in values):
            options[key] = {name: item for value in values for name, item in value.items()}
    try:
        return config_class(**options)
    except pydantic.ValidationError as errors:
        raise RunError("\n".join(format_validation_error(x, config_class) for x in errors.errors())) from None


def format_validation_error(error: Any, config_class: type[Config]) -> str:
    if not error["loc"]:
        return f"Invalid options: {error['ctx']['error']}."
    key = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"Unknown option '{key}'.{format_suggestion(key, config_class.model_fields)}"
    if error["type"] == "missing":
        return f"The option {key} is required."
    may_hold_secrets = key.endswith("_kwargs")
    value = "" if may_hold_secrets else f" {redact_secrets(error['input'])!r}"
    return f"Invalid value{value} for {key}: {error['msg']}."


def main(config_class: type[Config] = Config, **train_arguments: Any) -> None:
    """The command line. A variant passes its own hooks, as in `rlkit.main(loss=my_loss)`."""
    try:
        train(parse_args(config_class=config_class), **train_arguments)
    except (RunError, OSError) as error:
        if isinstance(error, RunError) and error.__cause__:  # user code failed
            print(escape_control_characters("".join(traceback.format_exception(error.__cause__))), file=sys.stderr)
        sys.exit(f"rlkit: {escape_control_characters(str(error))}")
    except KeyboardInterrupt as error:
        name = str(error) if str(error) in signal.Signals.__members__ else "SIGINT"
        print(f"rlkit: Stopped by {name}.", file=sys.stderr)
        sys.exit(128 + signal.Signals[name])


if __name__ == "__main__" and "__file__" in globals():  # pasted into a notebook, the file only defines names
    main()
