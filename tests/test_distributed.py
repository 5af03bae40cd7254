"""Multi-process training with the accelerate configs in configs/accelerate.

Process startup dominates the cost, so each layout executes all of its runs in one launch.
"""

import functools
import json
import os
import re
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import transformers
from multi_run_trainer import train_and_record_layout
from processes import PythonProcess, find_free_port, format_flags, launch_with_accelerate, wait_until
from tiny_models import create_tokenizer
from training import (
    assert_same_weights,
    compute_relative_error,
    get_options,
    load_saved_weights,
    read_jsonl,
    run_training,
)

import rlkit

FSDP_ENV = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
CASE_DEFAULTS = {
    "reward_funcs": ["tasks:score_with_ties"],
    "prompts_per_step": 5,
    "micro_batch_tokens": 40,
    "learning_rate": 1e-5,
}
CASES = {
    "grpo": {"beta": 0.1, "loss_type": "grpo", "scale_rewards": "batch", "num_iterations": 2},
    "grpo-lora": {"use_peft": True, "gradient_checkpointing": True},
    "dpo": {"algorithm": "online_dpo", "eval_strategy": "steps"},
    "dpo-lora": {"algorithm": "online_dpo", "use_peft": True},
    "idle-ranks": {"prompts_per_step": 1, "num_generations": 2, "max_steps": 4},
    "vision": {"dataset_name": "tasks:create_image_rows", "prompts_per_step": 2},
    "staleness": {"max_staleness": 2, "max_steps": 4, "prompts_per_step": 3, "learning_rate": 1e-4},
}
MIGRATION_OPTIONS = {"beta": 0.1, "learning_rate": 1e-5, "save_strategy": "steps", "resume_from_checkpoint": True}
SIGTERM_OPTIONS = {"beta": 0.1, "resume_from_checkpoint": True}


def create_layout_param(name, process_count):
    label = f"{name}-{process_count}"
    return pytest.param(name, process_count, id=label, marks=[pytest.mark.slow, pytest.mark.xdist_group(label)])


DDP = create_layout_param("ddp", 2)
ZERO2 = create_layout_param("zero2", 3)
ZERO3 = create_layout_param("zero3", 2)
SINGLE_PROCESS_ZERO3 = create_layout_param("zero3", 1)
SIGTERM_LAYOUTS = [DDP, ZERO3]
MIGRATION_LAYOUTS = [ZERO2, ZERO3]


def get_case_options(case, get_tiny_model, directory):
    model_directory = get_tiny_model("qwen2_5_vl" if case == "vision" else "qwen3")
    return get_options(model_directory, directory / case, **CASE_DEFAULTS | CASES[case])


def interrupt_run(layout, process_count, model_directory, directory):
    """Send SIGTERM to the launcher after the first step. Return its exit status, output and checkpoint steps."""
    options = get_options(model_directory, directory / "interrupted", **SIGTERM_OPTIONS, max_steps=10**5)
    with launch_with_accelerate(layout, process_count, options, directory) as trainer:
        wait_until(lambda: (directory / "interrupted/metrics.jsonl").exists() or trainer.poll() is not None)
        trainer.send_signal(signal.SIGTERM)
        status = trainer.wait(60)
    steps = [int(path.name.removeprefix("checkpoint-")) for path in directory.glob("interrupted/checkpoint-*")]
    return SimpleNamespace(status=status, output=trainer.output, checkpoint_steps=steps)


@pytest.fixture(scope="module")
def get_launch(get_tiny_model, model_directory, tmp_path_factory):
    """Return a function that executes all runs of a layout once."""

    @functools.cache
    def launch_once(layout, process_count):
        directory = tmp_path_factory.mktemp(layout)
        runs = [get_case_options(case, get_tiny_model, directory) for case in CASES]
        if (layout, process_count) in [param.values for param in MIGRATION_LAYOUTS]:
            run_training(model_directory, directory / "migrated", **MIGRATION_OPTIONS, max_steps=2)
            runs.append(get_options(model_directory, directory / "migrated", **MIGRATION_OPTIONS, max_steps=4))
        interruption = None
        if (layout, process_count) in [param.values for param in SIGTERM_LAYOUTS]:
            interruption = interrupt_run(layout, process_count, model_directory, directory)
            max_steps = max(interruption.checkpoint_steps, default=0) + 3
            for name in ("interrupted", "uninterrupted"):
                runs.append(get_options(model_directory, directory / name, **SIGTERM_OPTIONS, max_steps=max_steps))
        (directory / "runs.json").write_text(json.dumps(runs))
        options = {"runs": str(directory / "runs.json")}
        with launch_with_accelerate(layout, process_count, options, directory, "tests/multi_run_trainer.py") as trainer:
            trainer.wait(600)
        return SimpleNamespace(directory=directory, trainer=trainer, interruption=interruption)

    def get_successful_launch(layout, process_count):
        launch = launch_once(layout, process_count)
        launch.output = launch.trainer.wait_for_exit()
        return launch

    return get_successful_launch


@pytest.fixture(scope="module")
def get_baseline(get_tiny_model, tmp_path_factory):
    """Return a function that maps a case to its cached single-process run."""
    directory = tmp_path_factory.mktemp("baseline")
    return functools.cache(lambda case: train_and_record_layout(get_case_options(case, get_tiny_model, directory)))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout, process_count", [DDP, ZERO2, ZERO3, SINGLE_PROCESS_ZERO3])
def test_update_is_independent_of_layout(get_launch, get_baseline, layout, process_count, case):
    directory = get_launch(layout, process_count).directory / case
    baseline = get_baseline(case)
    actual = torch.load(directory / "layout.pt")
    expected = torch.load(baseline.output_dir / "layout.pt")
    assert actual["world_size"] == process_count
    assert actual["is_sharded"] == (layout != "ddp")
    assert actual["local_fraction"] == pytest.approx(1 if layout == "ddp" else 1 / process_count, abs=0.05)
    assert read_jsonl(directory / "completions.jsonl") == read_jsonl(baseline.output_dir / "completions.jsonl")
    for gradient, expected_gradient in zip(actual["gradients"], expected["gradients"], strict=True):
        assert compute_relative_error(gradient, expected_gradient) < 1e-4
    assert compute_relative_error(load_saved_weights(directory), load_saved_weights(baseline.output_dir)) < 1e-5
    for metrics, expected_metrics in zip(read_jsonl(directory / "metrics.jsonl"), baseline.history, strict=True):
        for key in ("reward", "loss", "grad_norm"):
            assert metrics[key] == pytest.approx(expected_metrics[key], rel=1e-3, abs=1e-6), key


@pytest.mark.parametrize("layout, process_count", MIGRATION_LAYOUTS)
def test_checkpoint_resumes_in_another_layout(get_launch, model_directory, tmp_path, layout, process_count):
    """Steps 1, 2, 5 and 6 run in this process, and steps 3 and 4 in the launch."""
    launch = get_launch(layout, process_count)
    assert f"Resuming from {launch.directory}/migrated/checkpoint-2" in launch.output
    assert (launch.directory / "migrated/checkpoint-4").exists()
    resumed = run_training(model_directory, launch.directory / "migrated", **MIGRATION_OPTIONS, max_steps=6)
    uninterrupted = run_training(model_directory, tmp_path, **MIGRATION_OPTIONS, max_steps=6)
    initial_weights = load_saved_weights(model_directory)

    def compute_weight_change(run):
        return {name: tensor - initial_weights[name] for name, tensor in load_saved_weights(run.output_dir).items()}

    assert compute_relative_error(compute_weight_change(resumed), compute_weight_change(uninterrupted)) < 1e-3
    expected_kl = [metrics["kl"] for metrics in uninterrupted.history]
    assert [metrics["kl"] for metrics in resumed.history] == pytest.approx(expected_kl, abs=1e-6)


@pytest.mark.parametrize("layout, process_count", SIGTERM_LAYOUTS)
def test_sigterm_saves_a_checkpoint_that_resumes_exactly(get_launch, layout, process_count):
    launch = get_launch(layout, process_count)
    assert launch.interruption.status != 0
    assert launch.interruption.checkpoint_steps, launch.interruption.output
    assert f"Resuming from {launch.directory}/interrupted/" in launch.output
    assert f"Resuming from {launch.directory}/uninterrupted/" not in launch.output
    assert_same_weights(launch.directory / "interrupted", launch.directory / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout, fault, message",
    [
        ("zero3", "raise", "ZeroDivisionError"),
        ("ddp", "die", "has exited"),
        ("zero3", "hang", "No progress .* rank 1"),
    ],
)
def test_all_ranks_exit_when_one_fails(model_directory, tmp_path, layout, fault, message):
    """There is no launcher to terminate the other rank, as on separate nodes."""
    options = get_options(model_directory, tmp_path / "run", max_steps=5, stall_timeout=6)
    arguments = ["tests/fault_injection_trainer.py", *format_flags(options)]
    env = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "FAULT": f"{fault}:1:2",
    }
    if layout == "zero3":
        env |= FSDP_ENV
    with (
        PythonProcess(arguments, tmp_path / "0.log", env | {"RANK": "0"}) as healthy_rank,
        PythonProcess(arguments, tmp_path / "1.log", env | {"RANK": "1"}) as faulty_rank,
    ):
        assert healthy_rank.wait(180) != 0
        assert faulty_rank.wait(30) != 0
    fault_time = float(re.search(r"fault at (\S+)", faulty_rank.output)[1])
    assert time.time() - fault_time < 30
    assert re.search(message, healthy_rank.output), healthy_rank.output


def test_weights_load_without_fsdp_ram_efficient_loading(model_directory, tmp_path, monkeypatch):
    """With this variable, which accelerate sets, some transformers versions load zeros on local ranks above 0."""
    variable = "FSDP_CPU_RAM_EFFICIENT_LOADING"
    reward_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory, num_labels=1)
    reward_model.save_pretrained(tmp_path / "reward_model")
    create_tokenizer().save_pretrained(tmp_path / "reward_model")
    original_from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
    values = []

    def record_and_load(model_class, *arguments, **options):
        values.append(os.environ[variable])
        return original_from_pretrained(model_class, *arguments, **options)

    monkeypatch.setenv(variable, "true")
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(record_and_load))
    run_training(model_directory, tmp_path / "run", reward_model_name_or_path=str(tmp_path / "reward_model"))
    assert values == ["false", "false"]


@pytest.mark.parametrize(
    "env, message",
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed configuration. Use .*/zero2.yaml or zero3.yaml"),
        (FSDP_ENV | {"FSDP_VERSION": "1"}, "FSDP1"),
        (FSDP_ENV | {"FSDP_OFFLOAD_PARAMS": "true"}, "offloaded"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "fp16"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "are not connected"),
    ],
)
def test_unsupported_launch_is_rejected(model_directory, tmp_path, monkeypatch, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rlkit.RunError, match=message):
        run_training(model_directory, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, accelerate creates a process group")
def test_accelerate_cpu_launch_without_process_group_is_rejected(model_directory, tmp_path):
    flags = format_flags(get_options(model_directory, tmp_path / "run"))
    arguments = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", "2", "rlkit.py", *flags]
    with PythonProcess(arguments, tmp_path / "launch.log") as trainer:
        assert "are not connected" in trainer.wait_for_exit(expected_status=1)
