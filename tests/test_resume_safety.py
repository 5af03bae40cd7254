"""No command discards trained weights, and success means that the requested data was trained on."""

import datetime
import json
import resource
import signal
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import numpy as np
import peft
import pytest
import torch
from chat_templates import BYTE_MODEL_OVERRIDES, create_byte_tokenizer, decode_prompts
from processes import PythonProcess, format_flags, launch_with_accelerate, wait_until
from tiny_models import BOS_ID, VOCABULARY, load_model
from training import assert_same_weights, call_before_step, get_options, read_jsonl, run_training

import rlkit

ROWS = [{"prompt": f"w{index}"} for index in range(12)]
NEW_ROWS = [{"prompt": f"w{index}"} for index in range(20, 26)]


@pytest.fixture
def train(model_directory, tmp_path):
    """Return a function that trains in `tmp_path / name`, with a checkpoint after the last step."""

    def train_in_directory(name="run", rows=ROWS, arguments=None, **options):
        arguments = {"train_dataset": rows} | (arguments or {})
        options = {"save_strategy": "steps", "max_completion_length": 4} | options
        return run_training(model_directory, tmp_path / name, arguments, **options)

    return train_in_directory


def read_trained_prompts(directory):
    """Return the prompt of each group, sorted."""
    return sorted(sample["prompt"] for sample in read_jsonl(directory / "completions.jsonl")[::4])


def get_prompts(rows):
    return sorted(row["prompt"] for row in rows)


def read_model_and_logs(directory):
    return {name: (directory / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")}


# Remaining work


@pytest.mark.parametrize("prompts_per_step, expected_steps", [(6, 3), (2, 5)])
def test_resume_with_new_batch_size_trains_on_remaining_prompts(train, tmp_path, prompts_per_step, expected_steps):
    train()
    run = train(resume_from_checkpoint=True, max_steps=None, prompts_per_step=prompts_per_step)
    assert len(run.history) == expected_steps
    assert read_trained_prompts(tmp_path / "run") == get_prompts(ROWS)


@pytest.mark.slow
def test_resume_with_more_processes_trains_on_remaining_prompts(model_directory, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    options = get_options(model_directory, tmp_path / "run", dataset_name=str(tmp_path / "rows.json"))
    options |= {"prompts_per_step": None, "per_device_train_batch_size": 12, "save_strategy": "steps"}
    rlkit.train(rlkit.Config(**options))
    options |= {"resume_from_checkpoint": True, "max_steps": None}
    with launch_with_accelerate("ddp", 2, options, tmp_path) as launcher:
        launcher.wait_for_exit()
    assert read_trained_prompts(tmp_path / "run") == get_prompts(ROWS)


@pytest.mark.parametrize("parent_steps", [4, 1], ids=["finished epoch", "partial epoch"])
def test_fork_onto_new_data_trains_full_epoch(train, tmp_path, parent_steps):
    train(max_steps=parent_steps)
    train("fork", NEW_ROWS, resume_from_checkpoint=tmp_path / f"run/checkpoint-{parent_steps}", max_steps=None)
    assert read_trained_prompts(tmp_path / "fork") == get_prompts(NEW_ROWS)


def test_fork_onto_new_data_resumes_before_its_first_checkpoint(train, tmp_path):
    train(max_steps=1)
    with pytest.raises((rlkit.RunError, ZeroDivisionError)):
        checkpoint = tmp_path / "run/checkpoint-1"
        train("fork", NEW_ROWS, {"rollout": lambda *_: 1 / 0}, resume_from_checkpoint=checkpoint, max_steps=None)
    train("fork", NEW_ROWS, resume_from_checkpoint=True, max_steps=None)
    assert read_trained_prompts(tmp_path / "fork") == get_prompts(NEW_ROWS)


def test_fork_with_nothing_to_train_is_refused_unless_max_steps_is_zero(train, tmp_path):
    train(max_steps=None)
    checkpoint = tmp_path / "run/checkpoint-4"
    for max_steps in (None, 4, 2):
        with pytest.raises(rlkit.RunError, match="max_steps|num_train_epochs"):
            train("fork", resume_from_checkpoint=checkpoint, max_steps=max_steps)
    train("fork", resume_from_checkpoint=checkpoint, max_steps=0)
    assert_same_weights(tmp_path / "fork", tmp_path / "run")


# Fingerprints and options


def test_resume_on_later_date_renders_same_prompts(get_tiny_model, tmp_path, monkeypatch):
    class LaterDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + datetime.timedelta(days=2)

    model_directory = get_tiny_model("qwen3", **BYTE_MODEL_OVERRIDES)
    arguments = {"train_dataset": ROWS, "processing_class": create_byte_tokenizer("llama3_2")}
    options = {"system_prompt": "Be brief.", "save_strategy": "steps", "prompts_per_step": 1}
    first_run = run_training(model_directory, tmp_path, arguments, max_steps=1, **options)
    later_time = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: later_time)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", LaterDatetime)
    monkeypatch.setattr(rlkit, "datetime", LaterDatetime, raising=False)
    second_run = run_training(model_directory, tmp_path, arguments, resume_from_checkpoint=True, **options)
    assert str(datetime.date.today().year) in decode_prompts(first_run)[0]
    assert decode_prompts(second_run) == decode_prompts(first_run)
    assert len(second_run.history) == 2


@pytest.mark.parametrize(
    "column, old_value, new_value",
    [
        ("labels", [1, 2], [1, 3]),
        ("labels", {"answer": {"value": 1}}, {"answer": {"value": 2}}),
        ("image_label", "cat", "dog"),
        ("labels", b"a", b"b"),
        ("labels", np.zeros(2000), 1.0 * (np.arange(2000) == 1000)),
    ],
    ids=["list", "dict", "column named like an image", "bytes", "array with abbreviated repr"],
)
def test_resume_refuses_changed_column(train, column, old_value, new_value):
    train(rows=[{"prompt": "w1", column: old_value}], max_steps=1)
    with pytest.raises(rlkit.RunError, match=r"\bdataset\b"):
        train(rows=[{"prompt": "w1", column: new_value}], resume_from_checkpoint=True)


def test_resume_accepts_reordered_keys_and_recreated_objects(train):
    class Checker:
        pass

    checkers = [Checker(), Checker()]
    train(rows=[{"prompt": "w1", "labels": {"a": 1, "b": 2}, "checker": checkers[0]}], max_steps=1)
    run = train(
        rows=[{"checker": checkers[1], "labels": {"b": 2, "a": 1}, "prompt": "w1"}], resume_from_checkpoint=True
    )
    assert len(run.history) == 2


def test_changed_options_are_printed_and_recorded(train, tmp_path, capsys):
    train(max_steps=1)
    capsys.readouterr()
    train(resume_from_checkpoint=True, learning_rate=0.25)
    output = capsys.readouterr().err
    assert any("learning_rate" in line and "0.001" in line and "0.25" in line for line in output.splitlines())
    train(resume_from_checkpoint=True, learning_rate=0.25, temperature=0.75)
    changes = json.dumps(json.loads((tmp_path / "run/run.json").read_text())["config_changes"])
    assert changes.count("learning_rate") == 1
    assert all(value in changes for value in ("0.001", "0.25", "temperature", "0.75"))


def test_resume_with_unchanged_options_records_no_change(train, tmp_path):
    train(max_steps=1)
    train(max_steps=1, resume_from_checkpoint=True)
    assert not json.loads((tmp_path / "run/run.json").read_text()).get("config_changes")


# Saved weights and logs


@pytest.mark.parametrize("max_steps", [0, 1, 2])
def test_resume_keeps_model_that_is_newer_than_checkpoint(train, tmp_path, max_steps):
    train(max_steps=1)
    train(max_steps=3, resume_from_checkpoint=True, save_strategy="no")
    expected = read_model_and_logs(tmp_path / "run")
    with suppress(rlkit.RunError):
        train(max_steps=max_steps, resume_from_checkpoint=True)
    assert read_model_and_logs(tmp_path / "run") == expected


@pytest.mark.parametrize("is_in_checkpoint", [False, True])
def test_resume_tolerates_partial_log_line(train, tmp_path, is_in_checkpoint):
    """A checkpoint that is saved after the failed write records a log size that includes the partial line."""
    train(max_steps=1)
    log_path = tmp_path / "run/metrics.jsonl"
    log_path.write_text(log_path.read_text() + '{"step": 2, "rew')
    if is_in_checkpoint:
        state_path = tmp_path / "run/checkpoint-1/state.json"
        state = json.loads(state_path.read_text())
        state["logs"]["metrics.jsonl"] = log_path.stat().st_size
        state_path.write_text(json.dumps(state))
    train(resume_from_checkpoint=True)
    assert [metrics["step"] for metrics in read_jsonl(log_path)] == [1, 2]


@contextmanager
def limit_file_size(byte_count):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_model_is_saved_when_last_checkpoint_does_not_fit(train, tmp_path):
    train("expected")
    model_bytes = (tmp_path / "expected/model.safetensors").stat().st_size
    with limit_file_size(2 * model_bytes), suppress(rlkit.RunError):  # a checkpoint has 3 times the model's size
        train()
    assert not (tmp_path / "run/checkpoint-2").exists()
    assert_same_weights(tmp_path / "run", tmp_path / "expected")


def test_model_is_saved_or_checkpointed_when_last_evaluation_fails(train, tmp_path):
    def fail_in_last_evaluation(completions, trainer_state):
        assert trainer_state.global_step < 2
        return list(range(len(completions)))

    with pytest.raises(rlkit.RunError, match="AssertionError"):
        arguments = {"reward_funcs": [fail_in_last_evaluation], "eval_dataset": NEW_ROWS}
        train(arguments=arguments, eval_strategy="steps", save_strategy="no")
    assert (tmp_path / "run/checkpoint-2").exists() or (tmp_path / "run/model.safetensors").exists()


# Signals and stalls


@contextmanager
def set_sighup_handler(handler):
    previous_handler = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_sighup_saves_checkpoint_and_exits_with_its_status(model_directory, tmp_path, monkeypatch):
    def handler(*_):
        """Keeps pytest alive if rlkit installs no handler."""

    monkeypatch.setattr(sys, "argv", ["rlkit", *format_flags(get_options(model_directory, tmp_path))])
    with set_sighup_handler(handler):
        with pytest.raises(SystemExit) as error:
            rlkit.main(**call_before_step(1, lambda: signal.raise_signal(signal.SIGHUP)))
        assert signal.getsignal(signal.SIGHUP) is handler
    assert error.value.code == 128 + signal.SIGHUP
    assert (tmp_path / "checkpoint-1/state.json").exists()


def test_ignored_sighup_stays_ignored(train):
    with set_sighup_handler(signal.SIG_IGN):
        run = train(arguments=call_before_step(1, lambda: signal.raise_signal(signal.SIGHUP)))
    assert len(run.history) == 2


@pytest.mark.slow
def test_sigterm_to_accelerate_launch_saves_checkpoint(model_directory, tmp_path):
    options = get_options(model_directory, tmp_path / "run", max_steps=100_000)
    command = ["-m", "accelerate.commands.launch", "--num_processes", 1, "rlkit.py", *format_flags(options)]
    log_path = tmp_path / "run/metrics.jsonl"
    with PythonProcess(command, tmp_path / "log") as launcher:
        wait_until(lambda: launcher.poll() is not None or log_path.exists() and log_path.stat().st_size)
        launcher.terminate()
        launcher.wait(60)
    last_step = read_jsonl(log_path)[-1]["step"]
    assert (tmp_path / f"run/checkpoint-{last_step}/state.json").exists(), launcher.output


STALLED_REWARD_SOURCE = """
    import threading
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(1)

    def stall_in_worker_thread():
        executor.submit(threading.Event().wait).result()

    def stall_in_executor_context():
        with ThreadPoolExecutor(1) as local_executor:
            local_executor.submit(threading.Event().wait).result()

    def stall_under_bare_except():
        while True:
            try:
                threading.Event().wait()
            except:
                pass

    def reward(completions, trainer_state):
        if trainer_state.global_step == 1:
            STALL()
        return list(range(len(completions)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("stall", ["stall_in_worker_thread", "stall_in_executor_context", "stall_under_bare_except"])
def test_stalled_reward_saves_checkpoint_and_exits(model_directory, tmp_path, stall):
    path = tmp_path / "stalled.py"
    path.write_text(textwrap.dedent(STALLED_REWARD_SOURCE).replace("STALL", stall))
    options = get_options(model_directory, tmp_path / "run", reward_funcs=[f"{path}:reward"], stall_timeout=2)
    with PythonProcess(["rlkit.py", *format_flags(options)], tmp_path / "log") as process:
        assert "stall_timeout" in process.wait_for_exit(1, timeout=120)
    assert (tmp_path / "run/checkpoint-1/state.json").exists()


# Adapters


def write_adapter_with_embeddings(model_directory, directory, vocabulary_size):
    model = load_model(model_directory)
    model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.add_(0.1 * torch.randn_like(layer.weight))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    model.save_pretrained(directory, save_embedding_layers=True)
    return str(directory)


def assert_saved_adapter_reproduces_model(run, model_directory, vocabulary_size):
    base_model = load_model(model_directory)
    base_model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    saved_model = peft.PeftModel.from_pretrained(base_model, run.output_dir)
    ids = torch.tensor([[BOS_ID, 12, 13, 14]])
    torch.testing.assert_close(saved_model(input_ids=ids).logits, run.model.cpu()(input_ids=ids).logits)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"], ids=["separate head", "tied head"])
def test_continued_adapter_keeps_stored_embeddings(get_tiny_model, tmp_path, architecture):
    adapter = write_adapter_with_embeddings(get_tiny_model(architecture), tmp_path / "adapter", len(VOCABULARY))
    run = run_training(adapter, tmp_path / "run")
    assert_saved_adapter_reproduces_model(run, get_tiny_model(architecture), len(VOCABULARY))


def test_adapter_with_resized_embeddings_trains_or_is_refused(get_tiny_model, tmp_path):
    adapter = write_adapter_with_embeddings(get_tiny_model("llama"), tmp_path / "adapter", len(VOCABULARY) + 8)
    try:
        run = run_training(adapter, tmp_path / "run")
    except rlkit.RunError as error:
        assert "embed" in str(error).replace(str(tmp_path), "")
    else:
        assert_saved_adapter_reproduces_model(run, get_tiny_model("llama"), len(VOCABULARY) + 8)
