"""Each reward function is called, sees the true inputs, and cannot corrupt the run."""

import asyncio
import copy
import functools
import json
import math
import sys
import textwrap

import pytest
import transformers
from chat_templates import BYTE_MODEL_OVERRIDES, create_byte_tokenizer
from processes import PythonProcess, format_flags
from tasks import score_even_tokens
from tiny_models import ARCHITECTURES, create_tokenizer
from training import get_options, read_jsonl, run_training

import rlkit

CHAT = [{"role": "user", "content": "Name a lake."}]


@pytest.fixture
def train_with_rewards(model_directory, tmp_path):
    def train(*reward_funcs, rows=None, **options):
        arguments = {"reward_funcs": list(reward_funcs), "train_dataset": rows}
        return run_training(model_directory, tmp_path / "run", arguments, **{"max_steps": 1} | options)

    return train


@pytest.fixture
def train_on_fixed_completion(get_tiny_model, tmp_path):
    """Return a function that trains on `CHAT` with the byte-level tokenizer, with every sample replaced by `text`."""

    def train(text, reward, template_name="qwen3"):
        def rollout(run, prompts, sampling):
            groups = rlkit.generate(run, prompts, sampling)
            for group in groups:
                for sample in group.samples:
                    sample.ids = run.processor.encode(text)
                    sample.logprobs = [0.0] * len(sample.ids)
            return rlkit.score(run, groups)

        arguments = {"reward_funcs": [reward], "train_dataset": [{"prompt": CHAT}], "rollout": rollout}
        arguments["processing_class"] = create_byte_tokenizer(template_name)
        options = {"max_steps": 1, "prompts_per_step": 1, "max_completion_length": 32, "max_logp_difference": 100}
        return run_training(get_tiny_model("qwen3", **BYTE_MODEL_OVERRIDES), tmp_path / "run", arguments, **options)

    return train


def write_module(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


# Inputs


@pytest.mark.parametrize("is_async", [False, True])
def test_mutating_arguments_has_no_effect_outside_call(train_with_rewards, tmp_path, is_async):
    rows = [{"prompt": [{"role": "user", "content": "w1"}], "tests": ["a", "b"], "labels": {"nested": [1]}}]
    original_rows = copy.deepcopy(rows)
    observed = []

    def mutate(prompts, completions, completion_ids, tests, labels, trainer_state):
        prompts[0][0]["content"] = "changed"
        completions[0][0]["content"] = "changed"
        completion_ids[0].clear()
        tests[0].clear()
        labels[0]["nested"].append(2)
        trainer_state.max_steps = -1
        completions.pop()
        return [0.0] * len(prompts)

    async def mutate_async(prompts, completions, completion_ids, tests, labels, trainer_state):
        return mutate(prompts, completions, completion_ids, tests, labels, trainer_state)

    async def observe(prompts, completions, completion_ids, tests, labels, trainer_state):
        observed.append({"prompt": prompts[0], "tests": tests[0], "labels": labels[0]})
        assert len(completions) == len(prompts)
        assert completions[0][0]["content"] != "changed"
        assert trainer_state.max_steps == 2
        return score_even_tokens(completion_ids)

    train_with_rewards(mutate_async if is_async else mutate, observe, rows=rows, max_steps=2)
    assert observed == original_rows * 2
    assert rows == original_rows
    assert "changed" not in (tmp_path / "run/completions.jsonl").read_text()


def test_column_value_is_copied_once_per_distinct_object(train_with_rewards):
    rows = [{"prompt": f"w{index}", "cases": [index]} for index in range(3)]
    received = []

    def record_cases(cases):
        received.extend(cases)
        return [float(index) for index in range(len(cases))]

    run = train_with_rewards(record_cases, rows=rows)
    copy_ids = {id(value) for value in received}
    assert sorted(received) == [[0]] * 4 + [[1]] * 4 + [[2]] * 4
    assert len(copy_ids) == 3
    assert copy_ids.isdisjoint(id(prompt.row["cases"]) for prompt in run.train_prompts)


def test_special_tokens_other_than_bos_padding_and_eos_are_kept(train_on_fixed_completion):
    observed = []

    def observe(completions):
        observed.extend(completion[0]["content"] for completion in completions)
        return [0] * len(completions)

    train_on_fixed_completion("<bos>So <answer>4</answer><pad><eos>", observe)
    assert set(observed) == {"So <answer>4</answer>"}


def test_unknown_parameter_is_refused_before_generation(model_directory, tmp_path):
    def score_prompt(prompt, completions):
        return [0] * len(completions)

    arguments = {"reward_funcs": [score_prompt], "rollout": lambda *_: pytest.fail("the run reached step 1")}
    with pytest.raises(rlkit.RunError, match=r"score_prompt") as error:
        run_training(model_directory, tmp_path, arguments)
    assert "prompts" in str(error.value)


def test_prompt_parameter_with_bound_value_is_accepted(train_with_rewards):
    def judge(completions, prompt):
        return [len(prompt)] * len(completions)

    assert train_with_rewards(functools.partial(judge, prompt="Rate it.")).history[0]["reward"] == 8


def test_positional_only_parameter_is_refused_before_generation(model_directory, tmp_path):
    def score_length(completions, /):
        return [0] * len(completions)

    arguments = {"reward_funcs": [score_length], "rollout": lambda *_: pytest.fail("the run reached step 1")}
    with pytest.raises(rlkit.RunError, match="score_length"):
        run_training(model_directory, tmp_path, arguments)


# Imports and names


def test_file_referenced_twice_is_imported_once(train_with_rewards, tmp_path, monkeypatch):
    source = """
        import pickle

        with open(__file__ + ".imports", "a") as file:
            file.write("x")
        calls = []

        def first(completions):
            calls.append(1)
            return [pickle.loads(pickle.dumps(first)) is first] * len(completions)

        def second(completions):
            return [len(calls)] * len(completions)
    """
    path = write_module(tmp_path / "shared_state.py", source)
    monkeypatch.chdir(tmp_path)
    run = train_with_rewards(f"{path}:first", "./shared_state.py:second")
    assert run.history[0]["reward"] == 2
    assert (tmp_path / "shared_state.py.imports").read_text() == "x"


def test_files_with_equal_names_are_separate_modules(train_with_rewards, tmp_path):
    source = "def constant(completions):\n    return [{}] * len(completions)\n"
    paths = [write_module(tmp_path / f"v{value}/equal_name.py", source.format(value)) for value in (1, 10)]
    assert train_with_rewards(*(f"{path}:constant" for path in paths)).history[0]["reward"] == 11


def test_file_named_like_standard_module_does_not_replace_it(train_with_rewards, tmp_path):
    path = write_module(tmp_path / "math.py", "def constant(completions):\n    return [3] * len(completions)\n")
    assert train_with_rewards(f"{path}:constant").history[0]["reward"] == 3
    assert sys.modules["math"] is math


def test_edited_file_is_reloaded_by_next_run(model_directory, tmp_path):
    for value in (1, 20):
        path = write_module(tmp_path / "edited.py", f"def constant(prompts):\n    return [{value}] * len(prompts)\n")
        run = run_training(model_directory, tmp_path / str(value), reward_funcs=[f"{path}:constant"], max_steps=1)
        assert run.history[0]["reward"] == value


@pytest.mark.slow
def test_reward_file_can_use_process_pool(model_directory, tmp_path):
    source = """
        from concurrent.futures import ProcessPoolExecutor

        def grade(completion):
            return 5

        def grade_in_pool(completions):
            with ProcessPoolExecutor(1) as executor:
                return list(executor.map(grade, completions))
    """
    path = write_module(tmp_path / "pooled.py", source)
    options = get_options(model_directory, tmp_path / "run", reward_funcs=[f"{path}:grade_in_pool"], max_steps=1)
    with PythonProcess(["rlkit.py", *format_flags(options)], tmp_path / "log") as process:
        process.wait_for_exit()
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["reward"] == 5


@pytest.mark.slow
def test_function_of_lazy_module_is_found(train_with_rewards):
    run = train_with_rewards("trl.rewards:accuracy_reward", rows=[{"prompt": CHAT, "solution": "$4$"}])
    assert run.history[0]["rewards/accuracy_reward/mean"] == 0


def test_function_named_reward_model_is_called_beside_reward_model(train_with_rewards, tmp_path):
    def reward_model(completions):
        return [1000] * len(completions)

    config = transformers.AutoConfig.for_model("llama", **ARCHITECTURES["llama"], num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "classifier")
    create_tokenizer().save_pretrained(tmp_path / "classifier")
    metrics = train_with_rewards(reward_model, reward_model_name_or_path=str(tmp_path / "classifier")).history[0]
    means = [value for key, value in metrics.items() if key.startswith("rewards/") and key.endswith("/mean")]
    assert len(means) == 2
    assert 1000 in means
    assert metrics["reward"] == pytest.approx(sum(means))


def test_generated_names_do_not_collide_with_function_names(train_with_rewards):
    def constant(completions, value):
        return [value] * len(completions)

    def constant_2(completions):
        return [100] * len(completions)

    def constant_4(completions):
        return [1000] * len(completions)

    partials = [functools.partial(constant, value=value) for value in (1, 10)]
    assert train_with_rewards(constant_2, constant_4, *partials).history[0]["reward"] == 1111


# Failures


def exit_at_second_step(completions, trainer_state):
    if trainer_state.global_step == 1:
        sys.exit()
    return list(range(len(completions)))


async def exit_at_second_step_async(completions, trainer_state):
    return exit_at_second_step(completions, trainer_state)


async def exit_in_child_task(completions, trainer_state):
    return await asyncio.create_task(exit_at_second_step_async(completions, trainer_state))


async def cancel_at_second_step(completions, trainer_state):
    if trainer_state.global_step == 1:
        raise asyncio.CancelledError
    return list(range(len(completions)))


@pytest.mark.parametrize(
    "reward", [exit_at_second_step, exit_at_second_step_async, exit_in_child_task, cancel_at_second_step]
)
def test_base_exception_in_reward_saves_checkpoint_and_fails(model_directory, tmp_path, monkeypatch, capsys, reward):
    options = get_options(model_directory, tmp_path, stall_timeout=10)
    del options["reward_funcs"]
    monkeypatch.setattr(sys, "argv", ["rlkit", *format_flags(options)])
    with pytest.raises(SystemExit) as error:
        rlkit.main(reward_funcs=[reward])
    output = f"{capsys.readouterr().err}{error.value.code}"
    assert error.value.code not in (None, 0)
    assert reward.__name__ in output
    assert "stall_timeout" not in output
    assert (tmp_path / "checkpoint-1/state.json").exists()


# Missing scores


@pytest.mark.parametrize("offset", [-5, 5])
def test_missing_score_is_replaced_by_group_mean(train_with_rewards, tmp_path, offset):
    def score_partially(group_ids):
        return [None if index % 4 == 0 else offset * (1 + group_id) for index, group_id in enumerate(group_ids)]

    def score_by_index(completions):
        return [index % 4 for index in range(len(completions))]

    run = train_with_rewards(score_partially, score_by_index, scale_rewards="none", reward_weights=[2, 1])
    advantages = [sample["advantage"] for sample in read_jsonl(tmp_path / "run/completions.jsonl")]
    assert advantages == pytest.approx([-1.5, -0.5, 0.5, 1.5] * 3)
    assert run.history[0]["rewards/score_partially/unscored_fraction"] == 0.25


def test_missing_score_does_not_create_preference_pair(train_with_rewards, tmp_path):
    def score_partially(completions):
        return [None, -5] * (len(completions) // 2)

    def score_constant(completions):
        return [1] * len(completions)

    train_with_rewards(score_partially, score_constant, algorithm="online_dpo")
    assert {sample["advantage"] for sample in read_jsonl(tmp_path / "run/completions.jsonl")} == {0}


def test_function_that_never_scores_is_reported(train_with_rewards, capsys):
    def return_nan(completions):
        return [math.nan] * len(completions)

    metrics = train_with_rewards(return_nan, score_even_tokens).history[0]
    assert metrics["rewards/return_nan/unscored_fraction"] == 1
    assert metrics["reward"] == pytest.approx(metrics["rewards/score_even_tokens/mean"])
    assert "return_nan" in capsys.readouterr().err


def test_zero_advantage_warning_shows_prompt_tail_and_completion(train_on_fixed_completion, capsys):
    def score_format(completions):
        return [completion[0]["content"].startswith("<think>") for completion in completions]

    train_on_fixed_completion("Deep.</think>Baikal<eos>", score_format, "qwen3_thinking_2507")
    _, _, warning = capsys.readouterr().err.partition("advantages")
    assert "<think>" in warning
    assert "Deep.</think>Baikal" in warning


# Custom metrics


@pytest.mark.parametrize("name", ["reward", "step", "loss", "grad_norm", "step_time", "rewards/log_value/mean"])
def test_logging_built_in_metric_name_is_refused(train_with_rewards, name):
    def log_value(completions, log_metric):
        log_metric(name, 99)
        return [0] * len(completions)

    with pytest.raises(rlkit.RunError, match=f"['\"` ]{name}['\"` ]"):
        train_with_rewards(log_value)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_metric_is_written_as_null(train_with_rewards, tmp_path, value):
    def log_value(completions, log_metric):
        log_metric("custom", value)
        return [0] * len(completions)

    train_with_rewards(log_value)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text(), parse_constant=pytest.fail)["custom"] is None
