r"""Multi-turn episodes with TRL's `tools` and `environment_factory` contract.

    rlkit.main(rollout=create_rollout(tools=[search], environment_factory=Game, max_tool_calling_iterations=8))

Run as a module, this file trains on `NumberGuessing`:

    python -m experiments.environments --model_name_or_path Qwen/Qwen3-0.6B --output_dir runs/guessing \
        --max_completion_length 1024 --chat_template_kwargs '{enable_thinking: false}'

Episodes advance independently: a slow tool delays only its own. A turn's calls run in order, off the main thread.
`max_completion_length` includes tool results, but neither the tool schemas nor the observation from `reset`.
"""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from transformers.utils import get_json_schema

import rlkit
from rlkit import Group, Prompt, Run, RunError, Sample, Sampling

type Message = dict[str, Any]
type Responder = Callable[[Episode, Sample], Coroutine[Any, Any, list[int] | None]]

CALL_MARKER = "toolcallmarker"  # locates the assistant's tool call in a rendered chat
PARSER_PREFIX_TOKENS = 128  # the parser needs only the generation prompt, and decodes all that it receives
LLAMA_3_RESPONSE_TEMPLATE = {  # Llama 3's tokenizers have no response_template, and transformers has no default
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant<|end_header_id|>\n\n",
    "fields": {
        "content": {"close": ["<|eot_id|>", "<|eom_id|>"], "content": "text"},
        "tool_calls": {
            "open_pattern": r'\{\s*"name"\s*:\s*"(?P<name>\w+)"\s*,\s*"parameters"\s*:',
            "close_pattern": r"\}\s*<\|eo[tm]_id\|>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


@dataclass
class Episode:
    prompt: Prompt  # its seed must be unique to the episode
    sample: Sample = field(default_factory=lambda: Sample([], [], "length", "", mask=[]))  # all turns so far
    turn_count: int = 0
    messages: list[Message] = field(default_factory=list)
    tools: dict[str, Callable] = field(default_factory=dict)
    environment: Any = None
    has_timed_out: bool = False

    def append_tokens(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        """Tokens without `logprobs` were not sampled, and are excluded from the loss."""
        self.sample.ids += ids
        self.sample.logprobs = (self.sample.logprobs or []) + (logprobs or [0.0] * len(ids))
        self.sample.mask = (self.sample.mask or []) + [logprobs is not None] * len(ids)


@cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all steps, because an async client is bound to the loop that first uses it."""
    event_loop = asyncio.new_event_loop()
    threading.Thread(target=event_loop.run_forever, daemon=True).start()
    return event_loop


def run_episodes(
    run: Run, episodes: list[Episode], sampling: Sampling, respond: Responder, max_turn_tokens: int | None = None
) -> None:
    """Fill each `episode.sample`. After a turn, `respond` returns the token ids to append, or None to end."""
    if sampling.regex or any(episode.prompt.images for episode in episodes):
        raise RunError("Multi-turn episodes support neither images nor vllm_structured_outputs_regex.")
    stream = rlkit.open_stream(run)
    responses: queue.SimpleQueue[tuple[Episode, Future]] = queue.SimpleQueue()

    def submit_turn(episode: Episode) -> None:
        remaining_tokens = sampling.max_tokens - len(episode.sample.ids)
        max_tokens = min(remaining_tokens, max_turn_tokens or remaining_tokens)
        seed = rlkit.derive_seed(episode.prompt.seed, episode.turn_count)
        prompt = Prompt(episode.prompt.ids + episode.sample.ids, seed)
        stream.submit(episode, prompt, replace(sampling, n=1, max_tokens=max_tokens))

    def enqueue_response(episode: Episode, future: Future) -> None:
        responses.put((episode, future))

    for episode in episodes:
        submit_turn(episode)
    active_count = len(episodes)
    while active_count:
        for episode, _, turn in stream.poll():
            episode.append_tokens(turn.ids, turn.logprobs)
            episode.sample.finish = turn.finish
            episode.sample.version = turn.version
            episode.turn_count += 1
            future = asyncio.run_coroutine_threadsafe(respond(episode, turn), get_event_loop())
            future.add_done_callback(partial(enqueue_response, episode))
        while active_count and not (stream.pending and responses.empty()):  # blocks only if nothing is generating
            episode, future = responses.get()
            response_ids = future.result()
            if response_ids is None:
                active_count -= 1
            elif len(episode.sample.ids) + len(response_ids) >= sampling.max_tokens:
                episode.sample.finish = "length"
                active_count -= 1
            else:
                episode.append_tokens(response_ids)
                submit_turn(episode)


def create_group(prompt: Prompt, episodes: Sequence[Episode]) -> Group:
    """A group has one prompt, so tokens after the episodes' common prefix become masked tokens of each sample."""
    columns = zip(*(episode.prompt.ids for episode in episodes), strict=False)
    prefix = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    for episode in episodes:
        sample = episode.sample
        unshared_ids = episode.prompt.ids[len(prefix) :]
        sample.ids = unshared_ids + sample.ids
        sample.logprobs = [0.0] * len(unshared_ids) + (sample.logprobs or [])
        sample.mask = [False] * len(unshared_ids) + (sample.mask or [])
    return Group(replace(prompt, ids=prefix), [episode.sample for episode in episodes])


def create_episodes(prompt: Prompt, count: int) -> list[Episode]:
    return [Episode(replace(prompt, seed=rlkit.derive_seed(prompt.seed, index))) for index in range(count)]


async def call_function(function: Callable, arguments: Message) -> Any:
    """A sync function gets a daemon thread: a pool would queue calls, and would wait at exit for a blocked one."""
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    future: Future = Future()
    future.set_running_or_notify_cancel()  # so that a timeout does not cancel it

    def call_in_thread() -> None:
        try:
            future.set_result(function(**arguments))
        except BaseException as error:  # a future cannot carry SystemExit or StopIteration into a task
            future.set_exception(RuntimeError(str(error)).with_traceback(error.__traceback__))

    threading.Thread(target=call_in_thread, daemon=True).start()
    return await asyncio.wrap_future(future)


async def call_tool(run: Run, episode: Episode, name: str, arguments: Message, timeout: float) -> Message:
    try:
        async with asyncio.timeout(timeout) as deadline:
            if name not in episode.tools:
                raise ValueError(f"Tool {name} not found.")
            result = await call_function(episode.tools[name], arguments)
        run.log_metric("tools/failure_frequency", 0)
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # SystemExit would stop the event loop
        run.log_metric("tools/failure_frequency", 1)
        episode.has_timed_out |= deadline.expired()
        result = {"error": f"Tool {name} timed out after {timeout:g} s." if deadline.expired() else str(error)}
    return {"role": "tool", "name": name, "content": str(result)}


class ChatFormat:
    """Converts between messages and token ids with the model's chat template and response template."""

    def __init__(self, run: Run, tools: dict[str, Callable]) -> None:
        self.tokenizer = rlkit.get_tokenizer(run.processor)
        self.schemas = [get_json_schema(tool) for tool in tools.values()]
        self.stop_ids = run.sampling.stop_ids
        self.render = partial(run.processor.apply_chat_template, tokenize=False, add_generation_prompt=True)
        self.options = run.config.chat_template_kwargs
        self.date = run.start_time
        self.response_template = getattr(self.tokenizer, "response_template", None)
        if not self.response_template and "<|start_header_id|>ipython" in str(run.processor.chat_template):
            self.response_template = LLAMA_3_RESPONSE_TEMPLATE
        if not self.response_template:
            from transformers.cli.serving.utils import get_response_template  # slow to import

            # transformers 5.17 takes the model, and 5.27 its config.
            model = SimpleNamespace(config=run.model.config, model_type=run.model.config.model_type)
            self.response_template = get_response_template(self.tokenizer, model)
        if not self.response_template:
            raise RunError("Tool calls cannot be parsed: set `response_template` on the tokenizer (processing_class).")
        self.encode_prompt_text = cache(partial(self.tokenizer.encode, add_special_tokens=False))

    def get_options(self, row: Message) -> Message:
        return self.options | (rlkit.parse_json_cell(row.get("chat_template_kwargs")) or {})

    def encode_prompt(self, messages: list[Message], row: Message) -> list[int]:
        if rlkit.parse_json_cell(row.get("tools")):
            raise RunError("The dataset's `tools` column conflicts with the rollout's own tools. Remove the column.")
        with rlkit.set_template_date(self.date):
            text = self.render(messages, **self.get_options(row) | {"tools": self.schemas or None})
        if not all(schema["function"]["name"] in text for schema in self.schemas):
            raise RunError("The model's chat template does not render tools.")
        return self.encode_prompt_text(text)

    def parse_turn(self, ids: list[int], prefix: list[int]) -> Message:
        """A turn with a malformed tool call is plain text."""
        with suppress(ValueError, TypeError, KeyError):
            message = self.tokenizer.parse_response(ids, self.response_template, prefix=prefix, tools=self.schemas)
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
                return message | {"content": message.get("content") or ""}
        return {"role": "assistant", "content": self.tokenizer.decode(ids, skip_special_tokens=True)}

    def encode_results(self, results: list[Message], row: Message) -> list[int]:
        """Return the tokens that the template puts between the EOS token of a tool call and the next turn."""
        function = {"name": results[0]["name"], "arguments": {"marker": CALL_MARKER}}
        call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        text = self.render([{"role": "user", "content": "?"}, call, *results], **self.get_options(row))
        ids = self.tokenizer.encode(text.partition(CALL_MARKER)[2], add_special_tokens=False)
        for index, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[index + 1 :]
        raise RunError(f"The model's chat template does not end a tool call with an EOS token ({self.stop_ids}).")


def list_tools(tools: Sequence[Callable], environment: object) -> dict[str, Callable]:
    methods = inspect.getmembers(type(environment), inspect.isfunction)
    names = [name for name, _ in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
    return {tool.__name__: tool for tool in tools} | {name: getattr(environment, name) for name in names}


def reset_environment(environment: Any, row: Message) -> list[Message]:
    """Return the row's messages, with the observation appended to the last one."""
    if isinstance(row["prompt"], str):
        raise RunError("Tools require chat prompts. Give messages, or set system_prompt.")
    *messages, last_message = row["prompt"]
    observation = None if environment is None else environment.reset(**row)
    if observation is None:
        return row["prompt"]
    if not (isinstance(observation, str) and isinstance(last_message["content"], str)):
        raise RunError(f"`reset` returned {observation!r:.60}. It and the last message's content must be strings.")
    return [*messages, last_message | {"content": last_message["content"] + observation}]


def add_environment_rewards(episodes: list[Episode]) -> None:
    """Add `get_reward()` with weight 1, as a score named after the environment's class."""

    async def get_rewards() -> list[float | None]:
        return await asyncio.gather(*(call_function(episode.environment.get_reward, {}) for episode in episodes))

    rewards = asyncio.run_coroutine_threadsafe(get_rewards(), get_event_loop()).result()
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.sample.scores[type(episode.environment).__name__] = None if reward is None else float(reward)
        if reward is not None:
            episode.sample.reward = (episode.sample.reward or 0.0) + float(reward)


def create_rollout(
    tools: Sequence[Callable] | None = None,
    environment_factory: Callable[[], Any] | None = None,
    max_tool_calling_iterations: int | None = None,
    tool_timeout: float = 60.0,
) -> rlkit.RolloutFunction:
    """A tool that raises, or runs for more than `tool_timeout` seconds, gives the model an error message."""
    idle_environments: list[Any] = []  # instances are reused across steps

    def run_rollout(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        async def respond(episode: Episode, turn: Sample) -> list[int] | None:
            prefix = (episode.prompt.ids + episode.sample.ids[: -len(turn.ids)])[-PARSER_PREFIX_TOKENS:]
            episode.messages.append(chat_format.parse_turn(turn.ids, prefix))
            calls = [call["function"] for call in episode.messages[-1].get("tool_calls", ())]
            if not calls or episode.turn_count - 1 == max_tool_calling_iterations:
                return None
            results = [await call_tool(run, episode, x["name"], x["arguments"], tool_timeout) for x in calls]
            episode.messages += results
            return chat_format.encode_results(results, episode.prompt.row)

        episodes_by_prompt = [create_episodes(prompt, sampling.n) for prompt in prompts]
        episodes = [episode for group_episodes in episodes_by_prompt for episode in group_episodes]
        for episode in episodes:
            if environment_factory:
                episode.environment = idle_environments.pop() if idle_environments else environment_factory()
                episode.sample.extras["environments"] = episode.environment
            episode.tools = list_tools(tools or (), episode.environment)
        chat_format = ChatFormat(run, episodes[0].tools)
        for episode in episodes:  # sequential, so that `reset` draws reproducibly from the global RNGs
            messages = reset_environment(episode.environment, episode.prompt.row)
            episode.prompt.ids = chat_format.encode_prompt(messages, episode.prompt.row)
            episode.sample.extras["prompt"] = messages

        run_episodes(run, episodes, sampling, respond)
        for episode in episodes:
            run.log_metric("tools/call_frequency", sum(message["role"] == "tool" for message in episode.messages))
            while episode.messages[-1]["role"] == "tool":  # these results exceeded max_completion_length
                episode.messages.pop()
            episode.sample.completion = episode.messages
        groups = rlkit.score(run, list(map(create_group, prompts, episodes_by_prompt)))
        if hasattr(episodes[0].environment, "get_reward"):
            add_environment_rewards(episodes)
        if environment_factory:  # a tool that timed out may still be using its environment
            idle_environments.extend(episode.environment for episode in episodes if not episode.has_timed_out)
        return groups

    return run_rollout


class NumberGuessing:
    def reset(self, number: int, **row: object) -> None:
        self.number = number
        self.is_solved = False

    def guess(self, number: int) -> str:
        """Compare a guess with the secret number.

        Args:
            number: The guess.
        """
        self.is_solved |= number == self.number
        return "correct" if number == self.number else "too low" if number < self.number else "too high"

    def get_reward(self) -> float:
        return float(self.is_solved)


if __name__ == "__main__":
    question = {"role": "user", "content": "Find the secret number from 1 to 100. Keep guessing until you are correct."}
    rlkit.main(
        rollout=create_rollout(environment_factory=NumberGuessing, max_tool_calling_iterations=7),
        train_dataset=[{"prompt": [question], "number": number} for number in range(1, 101)],
    )
