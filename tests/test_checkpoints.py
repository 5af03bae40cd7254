"""Checkpoints: a resumed run equals an uninterrupted run."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import time

import filelock
import pytest
import torch
from processes import PythonProcess, format_flags, wait_until
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import (
    assert_same_weights,
    call_before_step,
    get_options,
    list_checkpoint_steps,
    read_directory,
    read_jsonl,
    run_training,
)

import rlkit

RESUME_OPTIONS = {
    "save_strategy": "steps",
    "resume_from_checkpoint": True,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "max_steps": 6,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "prompts_per_step": 5,
}
uses_finished_run = pytest.mark.xdist_group("finished_run")


@pytest.fixture(scope="module")
def finished_run_directory(model_directory, tmp_path_factory):
    """An uninterrupted run with RESUME_OPTIONS, and checkpoints at steps 3 and 6. Tests must not modify it."""
    return run_training(model_directory, tmp_path_factory.mktemp("finished"), **RESUME_OPTIONS, save_steps=3).output_dir


def read_log_without_timings(path):
    return [{key: value for key, value in record.items() if "time" not in key} for record in read_jsonl(path)]


def assert_same_run(directory, expected_directory):
    assert_same_weights(directory, expected_directory)
    for filename in ("metrics.jsonl", "eval.jsonl", "completions.jsonl", "eval_completions.jsonl"):
        assert read_log_without_timings(directory / filename) == read_log_without_timings(expected_directory / filename)


def train_until_sigint(model_directory, output_directory, step, **options):
    arguments = call_before_step(step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run_training(model_directory, output_directory, arguments, **options)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        pytest.param({"beta": 0.1, "bf16": True}, marks=pytest.mark.slow),
        {"beta": 0.1, "bf16": True, "use_peft": True},
        pytest.param({"algorithm": "online_dpo", "use_peft": True}, marks=pytest.mark.slow),
    ],
    ids=["grpo", "grpo_kl_bf16", "grpo_kl_bf16_lora", "online_dpo_lora"],
)
def test_resume_after_sigint_equals_an_uninterrupted_run(model_directory, tmp_path, overrides):
    options = RESUME_OPTIONS | overrides
    directory = tmp_path / "resumed"
    for step in (1, 4):
        train_until_sigint(model_directory, directory, step, **options)
        assert list_checkpoint_steps(directory)[-1] == step
    run = run_training(model_directory, directory, **options)
    run_training(model_directory, tmp_path / "uninterrupted", **options)
    assert_same_run(directory, tmp_path / "uninterrupted")
    assert [metrics["step"] for metrics in run.history] == [1, 2, 3, 4, 5, 6]
    assert list_checkpoint_steps(directory) == [4, 6]
    suffixes = {path.suffix for path in read_directory(directory / "checkpoint-6")}
    assert suffixes <= {".json", ".safetensors", ".jinja", ".md"}  # no pickles


def train_single_threaded(model_directory, output_directory, options):
    torch.set_num_threads(1)
    run_training(model_directory, output_directory, **options)


def kill_training_process(process, directory, delay, wait_for_checkpoint, wait_for_save):
    """Start `process` and send it SIGKILL `delay` seconds after it opens `directory` or writes a new checkpoint."""
    metadata_path = directory / "run.json"

    def get_modification_time():
        return metadata_path.stat().st_mtime_ns if metadata_path.exists() else 0

    previous_modification_time = get_modification_time()
    process.start()
    try:
        wait_until(lambda: get_modification_time() > previous_modification_time)
        previous_steps = list_checkpoint_steps(directory)
        if wait_for_checkpoint:
            wait_until(lambda: list_checkpoint_steps(directory) != previous_steps)
        time.sleep(delay)
        while wait_for_save and not (directory / ".partial").exists():  # a save is shorter than wait_until's interval
            assert process.is_alive()
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_resume_after_20_sigkills_equals_an_uninterrupted_run(model_directory, tmp_path):
    options = RESUME_OPTIONS | {"max_steps": 90, "save_steps": 1, "save_total_limit": 1, "beta": 0.1, "eval_steps": 7}
    directory = tmp_path / "resumed"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.qwen3.modeling_qwen3"])
    rng = random.Random(0)
    interrupted_save_count = 0
    for index in range(20):
        process = context.Process(target=train_single_threaded, args=(model_directory, directory, options))
        delay = rng.uniform(0, 0.1)
        kill_training_process(process, directory, delay, wait_for_checkpoint=index % 5 > 0, wait_for_save=index % 2 > 0)
        interrupted_save_count += (directory / ".partial").exists()
    assert interrupted_save_count >= 5
    assert list_checkpoint_steps(directory)
    run_training(model_directory, directory, **options)
    run_training(model_directory, tmp_path / "uninterrupted", **options)
    assert_same_run(directory, tmp_path / "uninterrupted")


@uses_finished_run
def test_full_disk_preserves_the_previous_checkpoint(finished_run_directory, model_directory, tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", mount_point]).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    options = RESUME_OPTIONS | {"save_steps": 2, "save_total_limit": 1}
    try:
        # Writing checkpoint-4 fails in the background, and the error comes from the attempt to save a later step.
        with pytest.raises(rlkit.RunError, match="Cannot write checkpoint-[56] .*No space left.*checkpoint-2"):
            run_training(model_directory, mount_point / "run", **options)
        shutil.copytree(mount_point / "run", tmp_path / "moved")
    finally:
        subprocess.run(["umount", "-l", mount_point], check=True)
    run_training(model_directory, tmp_path / "moved", **options)
    assert_same_run(tmp_path / "moved", finished_run_directory)


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_and_exits_with_status_143(model_directory, tmp_path):
    directory = tmp_path / "run"
    flags = format_flags(get_options(model_directory, directory, max_steps=10**5))
    with PythonProcess(["rlkit.py", *flags], tmp_path / "log") as trainer:
        wait_until((directory / "metrics.jsonl").exists)
        trainer.terminate()
        output = trainer.wait_for_exit(143)
    assert "Stopped by SIGTERM" in output
    assert "Traceback" not in output
    assert list_checkpoint_steps(directory) == [len(read_jsonl(directory / "metrics.jsonl"))]


@pytest.mark.slow
def test_second_sigint_exits_a_hung_process_with_status_130(model_directory, tmp_path):
    arguments = ["tests/fault_injection_trainer.py", *format_flags(get_options(model_directory, tmp_path / "run"))]
    with PythonProcess(arguments, tmp_path / "log", {"FAULT": "hang:0:1"}) as trainer:
        wait_until(lambda: "fault at" in trainer.output or trainer.poll() is not None)
        trainer.send_signal(signal.SIGINT)
        time.sleep(0.5)  # pending signals of the same number are merged
        trainer.send_signal(signal.SIGINT)
        trainer.wait_for_exit(130, timeout=20)


def test_signal_between_iterations_is_deferred_to_the_step_boundary(model_directory, tmp_path):
    with (
        register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(KeyboardInterrupt),
    ):
        run_training(model_directory, tmp_path, num_iterations=3)
    assert list_checkpoint_steps(tmp_path) == [1]


@uses_finished_run
@pytest.mark.parametrize(
    "model_overrides, overrides, message",
    [
        ({"seed": 1}, {}, "another model"),
        ({}, {"dataset_train_split": "other"}, "another dataset"),
        ({}, {"algorithm": "online_dpo"}, "another algorithm"),
        ({}, {"use_peft": True}, "another (model|adapter)"),
        ({}, {"resume_from_checkpoint": False}, "contains another run"),
    ],
    ids=["model", "dataset", "algorithm", "adapter", "no_resume"],
)
def test_incompatible_run_is_rejected_without_modifying_the_directory(
    finished_run_directory, get_tiny_model, model_overrides, overrides, message
):
    original_files = read_directory(finished_run_directory)
    with pytest.raises(rlkit.RunError, match=message):
        run_training(get_tiny_model("qwen3", **model_overrides), finished_run_directory, **RESUME_OPTIONS | overrides)
    assert read_directory(finished_run_directory) == original_files


@uses_finished_run
def test_fork_continues_the_run_without_modifying_the_source(finished_run_directory, model_directory, tmp_path):
    original_files = read_directory(finished_run_directory)
    options = RESUME_OPTIONS | {"resume_from_checkpoint": finished_run_directory / "checkpoint-3"}
    run = run_training(model_directory, tmp_path, **options)
    assert_same_weights(tmp_path, finished_run_directory)
    assert [metrics["step"] for metrics in run.history] == [4, 5, 6]
    assert read_directory(finished_run_directory) == original_files


@uses_finished_run
def test_fork_without_a_checkpoint_resumes_from_its_source(finished_run_directory, model_directory, tmp_path):
    options = RESUME_OPTIONS | {"resume_from_checkpoint": finished_run_directory / "checkpoint-3"}
    train_until_sigint(model_directory, tmp_path, 3, **options)
    run = run_training(model_directory, tmp_path, **RESUME_OPTIONS)
    assert [metrics["step"] for metrics in run.history] == [4, 5, 6]


def truncate_optimizer_file(checkpoint):
    (path,) = checkpoint.glob("optimizer/*.safetensors")
    os.truncate(path, 5000)


def delete_optimizer_file(checkpoint):
    (path,) = checkpoint.glob("optimizer/*.safetensors")
    path.unlink()


def truncate_model_file(checkpoint):
    os.truncate(checkpoint / "model.safetensors", 5000)


def delete_model_file(checkpoint):
    (checkpoint / "model.safetensors").unlink()


def set_future_format(checkpoint):
    path = checkpoint / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))


@uses_finished_run
@pytest.mark.parametrize(
    "modify_checkpoint, message",
    [
        (truncate_optimizer_file, "is corrupt"),
        (delete_optimizer_file, "is missing the tensor"),
        (truncate_model_file, "is corrupt"),
        (delete_model_file, "is corrupt|is missing the tensor"),
        (set_future_format, "Upgrade rlkit"),
    ],
)
def test_unreadable_checkpoint_is_rejected(
    finished_run_directory, model_directory, tmp_path, modify_checkpoint, message
):
    directory = shutil.copytree(finished_run_directory, tmp_path / "run")
    modify_checkpoint(directory / "checkpoint-6")
    with pytest.raises(rlkit.RunError, match=message):
        run_training(model_directory, directory, **RESUME_OPTIONS)


def test_locked_output_directory_is_rejected(model_directory, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(rlkit.RunError, match="Another run is using"):
        run_training(model_directory, tmp_path)


@uses_finished_run
def test_saved_config_reproduces_the_run(finished_run_directory, tmp_path):
    rlkit.train(
        rlkit.parse_args(["--config", str(finished_run_directory / "config.yaml"), "--output_dir", str(tmp_path)])
    )
    assert_same_run(tmp_path, finished_run_directory)
