"""The `environment` workloads: every turn but the last calls a tool whose latency is log-normal.

A model with random weights writes no tool-call syntax, so both trainers' parsers are replaced. Their episode loops are
not.
"""

import asyncio
import math
import random
from contextlib import ExitStack
from typing import Any
from unittest import mock

import rlkit
from experiments.environments import Episode, create_episodes, create_group, run_episodes
from rlkit import Group, Prompt, Row, Run, Sample, Sampling

MEAN_LATENCY = 0.2  # seconds; the standard deviation of its logarithm is 1
RESULT_IDS = list(range(100, 116))
CHAT_TEMPLATE = "{{ messages[0].content }}"
rng = random.Random(0)


async def call_service() -> str:
    """Wait for a simulated service."""
    await asyncio.sleep(rng.lognormvariate(math.log(MEAN_LATENCY) - 0.5, 1))
    return ""


def get_rlkit_arguments(model_name: str, turn_count: int) -> Row:
    async def respond(episode: Episode, turn: Sample) -> list[int] | None:
        if episode.turn_count == turn_count:
            return None
        await call_service()
        return RESULT_IDS

    def rollout(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        episodes = [create_episodes(prompt, sampling.n) for prompt in prompts]
        run_episodes(run, [episode for group in episodes for episode in group], sampling, respond)
        return rlkit.score(run, list(map(create_group, prompts, episodes)))

    _, tokenizer = rlkit.load_config_and_processor(model_name, False)
    tokenizer.chat_template = CHAT_TEMPLATE
    return {"rollout": rollout, "processing_class": tokenizer}


def get_trl_arguments(tokenizer: Any, cleanup: ExitStack) -> Row:
    def parse_response(*_: object, **__: object) -> Row:
        call = {"type": "function", "function": {"name": "call_service", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.response_template = {"fields": {}}
    replacements: Row = {"parse_response": parse_response}
    replacements |= dict.fromkeys(["supports_tool_calling", "is_chat_template_prefix_preserving"], lambda _: True)
    cleanup.enter_context(mock.patch.multiple("trl.trainer.grpo_trainer", **replacements))
    cleanup.enter_context(mock.patch("trl.GRPOTrainer._get_tool_suffix_ids", lambda *_: RESULT_IDS))
    return {"tools": [call_service]}
