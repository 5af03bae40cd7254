"""experiments/environments.py, and experiments/tool_use.py, which shares its episode loop."""

import asyncio
import json
import random
import runpy
import statistics
import sys
import threading

import datasets
import pytest
import transformers
import trl
from chat_templates import BYTE_VOCABULARY, create_byte_tokenizer
from processes import format_flags
from reference import compare_gradients, get_samples
from tiny_models import SPECIAL_TOKENS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from training import LOGPROB_DIFFERENCE, get_options, read_completions, run_training

import rlkit
from experiments import environments, tool_use

QUESTION = [{"role": "user", "content": "Reach the target."}]
EOS_TOKENS = {"qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}
COLORS = ["red", "blue"]
COLOR_VOCABULARY = [*SPECIAL_TOKENS, "user", "assistant", "tool", "peek", *COLORS]
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


class Counter:
    """Written to TRL's contract."""

    def reset(self, target, **_):
        self.total = 0
        self.target = target
        return f" It is {target}."

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: A positive number.
        """
        if amount < 0:
            raise ValueError("amount is negative")
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total == self.target)

    def _cheat(self):
        self.total = self.target


async def look_up(key: str) -> dict:
    """Look up a key.

    Args:
        key: The key.
    """
    await asyncio.sleep(0)
    return {"value": key.upper()}


def format_call(name, template_name="qwen3", **arguments):
    if template_name == "qwen3":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return json.dumps({"name": name, "parameters": arguments})


def create_chat_tokenizer(template_name):
    tokenizer = create_byte_tokenizer(template_name)
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.eos_token = EOS_TOKENS[template_name]
    return tokenizer


def get_scripted_turn(tokenizer, script, prompt_ids):
    """`script` lists the assistant's turns, or maps the prompt's text to such a list."""
    text = tokenizer.decode(prompt_ids)
    turn_index = text.count("<|im_start|>assistant") + text.count("assistant<|end_header_id|>") - 1
    turns = script(text) if callable(script) else script
    return tokenizer.encode(turns[turn_index] + tokenizer.eos_token)


class ScriptedGenerator:
    def __init__(self, tokenizer, script):
        self.tokenizer = tokenizer
        self.script = script

    def load(self, version, weights):
        self.version = version
        return rlkit.checksums(weights)

    def sample(self, prompts, sampling, progress):
        samples = []
        for prompt in prompts:
            ids = get_scripted_turn(self.tokenizer, self.script, prompt.ids)[: sampling.max_tokens]
            finish = "stop" if ids[-1] == self.tokenizer.eos_token_id else "length"
            samples.append([rlkit.Sample(ids, [-1.0] * len(ids), finish, self.version)])
        return samples


@pytest.fixture(scope="module")
def chat_model_directory(get_tiny_model):
    vocabulary_size = len(BYTE_VOCABULARY) + len(CONTROL_TOKENS)
    return get_tiny_model("qwen3", vocab_size=vocabulary_size, max_position_embeddings=4096, num_hidden_layers=1)


@pytest.fixture
def run_script(chat_model_directory, tmp_path):
    """Return a function that evaluates scripted episodes, and returns the run and the groups."""

    def evaluate_script(script, rollout, template_name="qwen3", rows=None, reward_funcs=(), **options):
        groups = []

        def record_groups(run, prompts, sampling):
            groups.extend(rollout(run, prompts, sampling))
            return groups[-len(prompts) :]

        tokenizer = create_chat_tokenizer(template_name)
        arguments = {
            "rollout": record_groups,
            "generator": ScriptedGenerator(tokenizer, script),
            "processing_class": tokenizer,
            "train_dataset": [{"prompt": [{"role": "user", "content": "Train."}], "target": 5}],
            "eval_dataset": rows or [{"prompt": QUESTION, "target": 5}],
            "reward_funcs": list(reward_funcs),
        }
        defaults = {"max_steps": 0, "eval_strategy": "steps", "max_completion_length": 900, "dataset_name": None}
        return run_training(chat_model_directory, tmp_path / "run", arguments, **defaults | options), groups

    return evaluate_script


def list_tool_results(sample):
    return [message["content"] for message in sample.completion if message["role"] == "tool"]


def run_trl_episode(model_directory, output_directory, template_name, script, max_completion_length, **options):
    """Return TRL's training batch and the arguments of its reward function."""
    tokenizer = create_chat_tokenizer(template_name)
    reward_arguments = {}

    def record_arguments(**arguments):
        reward_arguments.update(arguments)
        return [0.0] * len(arguments["completions"])

    def generate_turn(prompt_ids, *_, **__):
        return [get_scripted_turn(tokenizer, script, ids) for ids in prompt_ids], None, None

    rows = [{"prompt": QUESTION, "target": 5} for _ in range(2)]
    config = trl.GRPOConfig(
        str(output_directory),
        use_cpu=True,
        bf16=False,
        report_to="none",
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=max_completion_length,
        **options,
    )
    trainer = trl.GRPOTrainer(
        model_directory,
        record_arguments,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        tools=[look_up],
        environment_factory=Counter,
    )
    trainer._generate_single_turn = generate_turn
    trainer.model.train()
    return trainer._generate_and_score_completions(rows), reward_arguments


@pytest.mark.slow
@pytest.mark.parametrize("template_name", EOS_TOKENS)
@pytest.mark.parametrize("max_length, max_iterations", [(900, None), (900, 1), (150, None), (200, None)])
def test_episode_matches_trl(run_script, chat_model_directory, tmp_path, template_name, max_length, max_iterations):
    script = [
        format_call("add", template_name, amount=2),
        format_call("add", template_name, amount=-1),
        format_call("look_up", template_name, key="é"),
        format_call("reset", template_name, target=2),
        format_call("add", template_name, amount=3),
        "Done.",
    ]
    if template_name == "qwen3":  # Llama 3 has neither reasoning nor several calls per turn
        script[0] = f"<think>\nSmall steps.\n</think>\n\n{script[0]}"
        script[2] = f"Two calls.\n{format_call('add', amount=0)}\n{script[2]}"
    arguments = {}

    def record_arguments(**reward_arguments):
        arguments.update(reward_arguments)
        return [0.0]

    rollout = environments.create_rollout([look_up], Counter, max_iterations)
    _, (group,) = run_script(
        script, rollout, template_name, reward_funcs=[record_arguments], max_completion_length=max_length
    )
    batch, trl_arguments = run_trl_episode(
        chat_model_directory, tmp_path, template_name, script, max_length, max_tool_calling_iterations=max_iterations
    )
    (sample,) = group.samples
    assert group.prompt.ids == batch["prompt_ids"][0].tolist()
    assert sample.ids == batch["completion_ids"][0].tolist()
    assert sample.mask == batch["tool_mask"][0].bool().tolist()
    assert arguments["completions"][0] == trl_arguments["completions"][0]
    assert vars(arguments["environments"][0]) == vars(trl_arguments["environments"][0])
    assert arguments["prompts"][0] == trl_arguments["prompts"][0]


@pytest.mark.parametrize("template_name", EOS_TOKENS)
def test_episode_is_scored_as_messages(run_script, template_name):
    def count_calls(completions, environments):
        assert [environment.total for environment in environments] == [5]
        return [sum("tool_calls" in message for message in messages) for messages in completions]

    script = [format_call("add", template_name, amount=2), format_call("add", template_name, amount=3), "Done."]
    run, (group,) = run_script(script, environments.create_rollout([], Counter), template_name, None, [count_calls])
    (sample,) = group.samples
    assert [message["role"] for message in sample.completion] == ["assistant", "tool"] * 2 + ["assistant"]
    assert list_tool_results(sample) == ["2", "5"]
    assert sample.scores == {"count_calls": 2.0, "Counter": 1.0}
    assert sample.reward == 3.0
    assert "Reach the target. It is 5." in run.processor.decode(group.prompt.ids)
    sampled_ids = [token for token, is_sampled in zip(sample.ids, sample.mask, strict=True) if is_sampled]
    assert run.processor.decode(sampled_ids) == "".join(turn + EOS_TOKENS[template_name] for turn in script)
    (metrics,) = run.evaluations
    assert metrics["eval_completions/mean_length"] == len(sampled_ids)
    assert metrics["eval_tools/call_frequency"] == 2
    assert metrics["eval_tools/failure_frequency"] == 0


@pytest.mark.parametrize("name", ["reset", "get_reward", "_cheat", "__init__", "total", "missing"])
def test_undeclared_tool_is_not_called(run_script, name):
    _, (group,) = run_script([format_call(name), "Done."], environments.create_rollout([], Counter))
    assert list_tool_results(group.samples[0]) == [str({"error": f"Tool {name} not found."})]
    assert group.samples[0].reward == 0


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error_type", [ValueError, TimeoutError, SystemExit, asyncio.CancelledError])
def test_tool_exception_becomes_error_message(run_script, error_type, is_async):
    def fail():
        """Fail."""
        raise error_type("no connection")

    async def fail_async():
        """Fail."""
        fail()

    tool = fail_async if is_async else fail
    run, (group,) = run_script([format_call(tool.__name__), "Done."], environments.create_rollout([tool], Counter))
    assert list_tool_results(group.samples[0]) == [str({"error": "no connection"})]
    assert run.evaluations[0]["eval_tools/failure_frequency"] == 1


def test_wrong_argument_name_becomes_error_message(run_script):
    _, (group,) = run_script([format_call("add", value=5), "Done."], environments.create_rollout([], Counter))
    assert "unexpected keyword argument 'value'" in list_tool_results(group.samples[0])[0]


@pytest.mark.parametrize(
    "body",
    ['{"name": "add"', '{"name": "add"}', '{"name": 1, "arguments": {}}', '{"name": "add", "arguments": 5}', "[]"],
)
def test_malformed_tool_call_ends_episode_as_text(run_script, body):
    text = f"<tool_call>\n{body}\n</tool_call>"
    _, (group,) = run_script([text], environments.create_rollout([], Counter))
    assert group.samples[0].completion == [{"role": "assistant", "content": text}]


@pytest.mark.parametrize("name", ["block", "block_async"])
def test_timeout_gives_error_message_and_environment_is_not_reused(run_script, name):
    release = threading.Event()
    instances = []

    class Blocking(Counter):
        def __init__(self):
            instances.append(self)

        def block(self):
            """Block."""
            release.wait(60)

        async def block_async(self):
            """Block."""
            await asyncio.sleep(60)

    def get_script(prompt):
        return [format_call(name), "Done."] if "It is 1." in prompt else ["Done."]

    rows = [{"prompt": QUESTION, "target": target} for target in (1, 2, 3)]
    rollout = environments.create_rollout([], Blocking, tool_timeout=0.05)
    _, groups = run_script(get_script, rollout, rows=rows, per_device_eval_batch_size=1)
    release.set()
    assert list_tool_results(groups[0].samples[0]) == [str({"error": f"Tool {name} timed out after 0.05 s."})]
    assert [instance.target for instance in instances] == [1, 3]


def test_hundreds_of_sync_tool_calls_run_concurrently(run_script):
    barrier = threading.Barrier(200, timeout=60)

    def meet():
        """Wait for all other episodes."""
        return barrier.wait()

    rollout = environments.create_rollout([meet], Counter)
    _, (group,) = run_script([format_call("meet"), "Done."], rollout, num_generations_eval=200)
    assert sorted(int(list_tool_results(sample)[0]) for sample in group.samples) == list(range(200))


def test_blocked_tool_does_not_delay_later_turns_of_other_episodes(run_script):
    is_signaled = threading.Event()

    def wait():
        """Wait for the signal."""
        return is_signaled.wait(30)

    def signal():
        """Send the signal."""
        is_signaled.set()

    def get_script(prompt):
        if "It is 1." in prompt:
            return [format_call("wait"), "Done."]
        return [format_call("add", amount=1), format_call("add", amount=1), format_call("signal"), "Done."]

    rows = [{"prompt": QUESTION, "target": target} for target in (1, 2)]
    _, groups = run_script(get_script, environments.create_rollout([wait, signal], Counter), rows=rows)
    assert list_tool_results(groups[0].samples[0]) == ["True"]


def test_result_beyond_max_completion_length_is_dropped(run_script):
    call = format_call("look_up", key="x" * 100)
    rollout = environments.create_rollout([look_up], Counter)
    _, (group,) = run_script([call, "Done."], rollout, max_completion_length=len(call) + 50)
    (sample,) = group.samples
    assert [message["role"] for message in sample.completion] == ["assistant"]
    assert sample.mask == [True] * (len(call) + 1)
    assert sample.finish == "length"


def test_exception_in_reset_ends_run(run_script):
    with pytest.raises(TypeError, match="target"):
        run_script(["Done."], environments.create_rollout([], Counter), rows=[{"prompt": QUESTION}])


def test_text_prompt_is_refused(run_script):
    with pytest.raises(rlkit.RunError, match="require chat prompts"):
        run_script(["Done."], environments.create_rollout([look_up]), rows=[{"prompt": "Text"}])


def test_tools_column_is_refused(run_script):
    rows = [{"prompt": QUESTION, "tools": [{"type": "function", "function": {"name": "search"}}]}]
    with pytest.raises(rlkit.RunError, match="`tools` column"):
        run_script(["Done."], environments.create_rollout([look_up]), rows=rows)


def test_template_gets_json_row_options_and_start_date(run_script):
    def run_in_1999(run, prompts, sampling):
        run.start_time = run.start_time.replace(year=1999, day=1)
        return environments.create_rollout([look_up])(run, prompts, sampling)

    template = "{{ greeting }} {{ strftime_now('%Y') }}." + create_chat_tokenizer("qwen3").chat_template
    rows = [{"prompt": QUESTION, "chat_template_kwargs": '{"greeting": "Hello"}'}]
    run, groups = run_script(["Done."], run_in_1999, rows=rows, chat_template=template)
    assert run.processor.decode(groups[0].prompt.ids).startswith("Hello 1999.")


def test_chat_template_without_tools_is_refused(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="does not render tools"):
        run_training(model_directory, tmp_path, {"rollout": environments.create_rollout([look_up])}, system_prompt="w1")


def test_model_without_response_template_is_refused(get_tiny_model, tmp_path):
    arguments = {"rollout": environments.create_rollout([look_up])}
    with pytest.raises(rlkit.RunError, match="response_template"):
        run_training(get_tiny_model("llama"), tmp_path, arguments, system_prompt="w1")


class HiddenColor:
    """An answer that ignores the result of `peek` has an expected reward of at most 0.5."""

    def reset(self, **_):
        self.color = random.choice(COLORS)

    def peek(self):
        """Return the color."""
        return self.color


def score_color(completions, environments):
    scores = []
    for messages, environment in zip(completions, environments, strict=True):
        named_colors = set(messages[-1]["content"].split()) & set(COLORS)
        has_tool_result = any(message["role"] == "tool" for message in messages)
        scores.append(float(has_tool_result and named_colors == {environment.color}))
    return scores


def create_color_tokenizer():
    """A tool call is the word `peek`, so that a randomly initialized model makes some."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(COLOR_VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for m in messages %}{{ m.role }} {{ m.content }} {{ m.tool_calls }} <eos> {% endfor %}assistant"
    )
    call = {"type": "function", "function": {"name": "peek", "arguments": {}}}
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<eos> assistant",
        "fields": {
            "content": {"close": "<eos>", "content": "text"},
            "tool_calls": {"open": "peek", "close": "<eos>", "content": "text", "repeats": True, "transform": call},
        },
    }
    return tokenizer


@pytest.fixture
def color_task(get_tiny_model):
    """The model directory and the `train` arguments."""
    return get_tiny_model("llama", vocab_size=len(COLOR_VOCABULARY), num_hidden_layers=1), {
        "processing_class": create_color_tokenizer(),
        "train_dataset": [{"prompt": [{"role": "user", "content": "user"}]}],
        "reward_funcs": score_color,
    }


@pytest.mark.slow
def test_model_learns_to_answer_with_tool_result(color_task, tmp_path):
    model_directory, arguments = color_task
    arguments["rollout"] = environments.create_rollout(environment_factory=HiddenColor, max_tool_calling_iterations=1)
    options = {"max_steps": 60, "prompts_per_step": 1, "num_generations": 64, "max_completion_length": 12}
    options |= {"learning_rate": 3e-3, "entropy_coef": 0.05}
    run = run_training(model_directory, tmp_path, arguments, dataset_name=None, **options)
    rewards = [metrics["reward"] for metrics in run.history]
    assert rewards[0] < 0.2
    assert statistics.mean(rewards[-5:]) > 0.8


def test_gradient_with_per_sample_observations_matches_reference(color_task, tmp_path):
    class HintedColor(HiddenColor):
        def reset(self, **_):
            super().reset()
            return f" {self.color}" * random.randint(1, 3)

    model_directory, arguments = color_task
    arguments["reward_funcs"] = lambda completion_ids: [len(ids) for ids in completion_ids]
    rollout = environments.create_rollout(environment_factory=HintedColor)
    options = {"dataset_name": None, "max_completion_length": 30, "num_generations": 8, "max_steps": 1}
    run, updates, gradient_error = compare_gradients(model_directory, tmp_path, arguments, rollout, **options)
    assert gradient_error < 1e-4
    assert run.history[0][LOGPROB_DIFFERENCE] < 1e-5
    assert not any(sample.mask[0] for sample in get_samples(updates[0]["groups"]))
    assert run.history[0]["tools/call_frequency"] > 0
    roles = {message["role"] for record in read_completions(tmp_path) for message in record["completion"]}
    assert roles == {"assistant", "tool"}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module_name", ["environments", "tool_use"])
def test_launch_command_trains(chat_model_directory, tmp_path, monkeypatch, module_name):
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model_directory)
    model.save_pretrained(tmp_path / "model")
    create_chat_tokenizer("qwen3").save_pretrained(tmp_path / "model")
    options = get_options(str(tmp_path / "model"), tmp_path / "run", max_steps=1, prompts_per_step=1)
    if module_name == "environments":
        del options["dataset_name"], options["reward_funcs"]
    monkeypatch.setattr(sys, "argv", [module_name, *format_flags(options)])
    runpy.run_module(f"experiments.{module_name}", run_name="__main__")
    records = read_completions(tmp_path / "run")
    assert len(records) == 4
    assert all(record["reward"] is not None for record in records)


def test_calculator_output_is_masked_and_sampled_ids_are_preserved(model_directory, tmp_path, monkeypatch):
    """Words of the tiny vocabulary replace the tags. A changed id would increase the log-prob difference."""
    monkeypatch.setattr(tool_use, "OPEN_TAG", "w1")
    monkeypatch.setattr(tool_use, "CLOSE_TAG", "w2")
    monkeypatch.setattr(tool_use, "evaluate_expression", lambda expression: "w50 w51")
    options = {"max_completion_length": 100, "max_steps": 1, "num_generations": 12}
    rollout = tool_use.sample_with_calculator
    run, updates, gradient_error = compare_gradients(model_directory, tmp_path, rollout=rollout, **options)
    assert gradient_error < 1e-4
    assert run.history[0][LOGPROB_DIFFERENCE] < 1e-5
    result_ids = run.processor.encode("= w50 w51", add_special_tokens=False)
    call_counts = []
    for sample in get_samples(updates[0]["groups"]):
        masked_ids = [token_id for token_id, is_sampled in zip(sample.ids, sample.mask, strict=True) if not is_sampled]
        call_counts.append(len(masked_ids) // 3)
        assert masked_ids == result_ids * call_counts[-1]
        assert len(sample.ids) <= 100
    assert max(call_counts) >= 2


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("12 * (3 + -1) / 5", "4.8"),
        ("1/0", "error"),
        ("9**9**9", "error"),
        ("open('x')", "error"),
        pytest.param("(" * 150, "error", id="nested_parentheses"),
    ],
)
def test_calculator_evaluates_only_basic_arithmetic(expression, expected):
    assert tool_use.evaluate_expression(expression) == expected
