"""A checkpoint is both a loadable model and an exact resume point, and it is written in the background."""

import errno
import threading

import internals
import peft
import pytest
import safetensors.torch
import torch
from tiny_models import BOS_ID, VISION_ARCHITECTURES, load_model
from training import call_before_step, compute_relative_error, list_checkpoint_steps, run_training

import rlkit

OPTIONS = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": None, "max_completion_length": 6}
INPUT_IDS = torch.tensor([[BOS_ID, 12, 13, 14]])
slow = pytest.mark.slow


def assert_exact_resume(model_directory, directory, create_arguments=dict, **overrides):
    """A run that starts from checkpoint-1 ends with the same weights as the run that wrote it. Return the latter."""
    options = OPTIONS | overrides
    expected = run_training(model_directory, directory / "first", create_arguments(), **options)
    checkpoint = directory / "first/checkpoint-1"
    arguments = create_arguments()
    actual = run_training(
        model_directory, directory / "second", arguments, resume_from_checkpoint=checkpoint, **options
    )
    assert all(metrics["grad_norm"] > 0 for metrics in expected.history)
    assert [metrics["step"] for metrics in actual.history] == [2]
    assert compute_relative_error(actual.model.state_dict(), expected.model.state_dict()) == 0
    return expected


def count_stored_elements(checkpoint):
    paths = checkpoint.rglob("*.safetensors")
    return sum(tensor.numel() for path in paths for tensor in safetensors.torch.load_file(path).values())


@pytest.mark.parametrize(
    "architecture, use_peft, bf16",
    [
        ("qwen3", False, True),
        ("qwen3", True, False),
        ("qwen3_moe", False, False),
        pytest.param("qwen2_5_vl", False, False, marks=slow),
        pytest.param("qwen3_moe", True, True, marks=slow),
        pytest.param("qwen2_5_vl", True, False, marks=slow),
        pytest.param("qwen3_vl", False, True, marks=slow),
        pytest.param("qwen3_5", False, True, marks=slow),
        pytest.param("qwen3_5", True, False, marks=slow),
        pytest.param("qwen3_5_text", False, False, marks=slow),
        pytest.param("qwen3_5_moe", False, False, marks=slow),
        pytest.param("qwen3_5_moe", True, False, marks=slow),
        pytest.param("qwen3_next", False, False, marks=slow),
        pytest.param("gemma3", False, False, marks=slow),
        pytest.param("gemma3", True, False, marks=slow),
        pytest.param("gemma4", False, False, marks=slow),
        pytest.param("gpt2", False, False, marks=slow),
    ],
)
def test_checkpoint_resumes_exactly_and_loads_as_a_model(get_tiny_model, tmp_path, architecture, use_peft, bf16):
    model_directory = get_tiny_model(architecture)
    dataset_name = "tasks:create_image_rows" if architecture in VISION_ARCHITECTURES else "tasks:create_rows"
    options = {"use_peft": use_peft, "bf16": bf16, "dataset_name": dataset_name, "beta": 0.1}
    run = assert_exact_resume(model_directory, tmp_path, **options)
    checkpoint = run.output_dir / "checkpoint-2"
    if use_peft:
        loaded = peft.PeftModel.from_pretrained(load_model(model_directory), checkpoint)
    else:
        loaded = load_model(checkpoint)
    assert compute_relative_error(loaded.state_dict(), run.model.state_dict()) == 0
    trainable_count = sum(parameter.numel() for parameter in run.model.parameters() if parameter.requires_grad)
    assert count_stored_elements(checkpoint) == pytest.approx(3 * trainable_count, abs=100)  # value and two moments


@slow
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_moe"])
def test_bf16_model_with_frozen_layer_resumes_exactly(get_tiny_model, tmp_path, architecture):
    """The checkpoint mixes fp32 master weights with frozen bf16 weights."""
    model_directory = get_tiny_model(architecture)

    def create_arguments():
        return {"model": freeze_first_layer(load_model(model_directory, dtype=torch.bfloat16))}

    run = assert_exact_resume(model_directory, tmp_path, create_arguments, bf16=True)
    assert compute_relative_error(load_model(run.output_dir / "checkpoint-2").state_dict(), run.model.state_dict()) == 0


def add_module(model):
    model.get_decoder().value_head = torch.nn.Linear(64, 1)
    return model


def wrap_module(model):
    layer = model.get_decoder().layers[0]
    layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Tanh())
    return model


def freeze_first_layer(model):
    model.get_decoder().layers[0].requires_grad_(False)
    return model


def add_named_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]), adapter_name="policy")


def add_adapter_and_unfreeze_norm(model):
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    model.get_decoder().norm.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    "architecture, modify_model",
    [
        ("qwen3", add_module),
        ("qwen3", wrap_module),
        ("qwen3", add_named_adapter),
        pytest.param("qwen3", freeze_first_layer, marks=slow),
        pytest.param("qwen3", add_adapter_and_unfreeze_norm, marks=slow),
        pytest.param("qwen2_5_vl", add_module, marks=slow),
        pytest.param("qwen3_moe", wrap_module, marks=slow),
    ],
)
def test_modified_model_resumes_exactly(get_tiny_model, tmp_path, architecture, modify_model):
    model_directory = get_tiny_model(architecture)

    def create_model():
        torch.manual_seed(0)
        return modify_model(load_model(model_directory))

    def create_arguments():
        if modify_model not in (add_module, wrap_module):
            return {"model": create_model()}
        # The built-in generators construct the model from its config, which does not describe these changes.
        return {"model": create_model(), "generator": internals.create_transformers_generator(create_model())}

    assert_exact_resume(model_directory, tmp_path, create_arguments)


@pytest.mark.parametrize("use_peft", [False, True])
def test_checkpoint_is_accepted_as_model_name_or_path(model_directory, tmp_path, use_peft):
    first = run_training(model_directory, tmp_path / "first", **OPTIONS, use_peft=use_peft, max_steps=1)
    second = run_training(str(first.output_dir / "checkpoint-1"), tmp_path / "second", max_steps=1, learning_rate=0)
    assert compute_relative_error(second.model.state_dict(), first.model.state_dict()) == 0


def intercept_checkpoint_writes(monkeypatch, callback):
    """Call `callback` in the writing thread, before each file of optimizer state is written."""
    save_file = safetensors.torch.save_file

    def save_after_callback(tensors, path, *arguments, **options):
        if "tensors-" in str(path):
            callback()
        save_file(tensors, path, *arguments, **options)

    monkeypatch.setattr(safetensors.torch, "save_file", save_after_callback)


def test_training_continues_during_a_write_without_changing_the_checkpoint(model_directory, tmp_path, monkeypatch):
    is_released = threading.Event()
    steps_at_release = []

    def release_write():
        steps_at_release.append(list_checkpoint_steps(tmp_path / "first"))
        is_released.set()

    intercept_checkpoint_writes(monkeypatch, lambda: is_released.wait(20))
    options = OPTIONS | {"save_steps": 2, "max_steps": 4}
    expected = run_training(model_directory, tmp_path / "first", call_before_step(3, release_write), **options)
    assert steps_at_release == [[]]  # step 3 updated the weights while checkpoint-2 was incomplete
    checkpoint = tmp_path / "first/checkpoint-2"
    actual = run_training(model_directory, tmp_path / "second", resume_from_checkpoint=checkpoint, **options)
    assert compute_relative_error(actual.model.state_dict(), expected.model.state_dict()) == 0


def test_failed_background_write_stops_the_run_and_is_retried(model_directory, tmp_path, monkeypatch):
    errors = [OSError(errno.EIO, "Input/output error")]

    def fail_once():
        if errors:
            raise errors.pop()

    intercept_checkpoint_writes(monkeypatch, fail_once)
    with pytest.raises(rlkit.RunError, match="Cannot write checkpoint-1 .*Input/output error"):
        run_training(model_directory, tmp_path, **OPTIONS, max_steps=5)
    assert list_checkpoint_steps(tmp_path) == [2]
    assert not (tmp_path / ".partial").exists()


@pytest.mark.parametrize("available_bytes, is_synchronous", [(2**20, True), (2**40, False)])
def test_write_is_synchronous_only_with_low_host_memory(
    model_directory, tmp_path, monkeypatch, available_bytes, is_synchronous
):
    threads = []
    internals.set_available_host_bytes(monkeypatch, available_bytes)
    intercept_checkpoint_writes(monkeypatch, lambda: threads.append(threading.current_thread()))
    run_training(model_directory, tmp_path, **OPTIONS)
    assert (threads[0] is threading.current_thread()) == is_synchronous
    assert list_checkpoint_steps(tmp_path) == [1, 2]
