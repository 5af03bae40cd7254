"""experiments/distillation.py, and the frozen models that it uses."""

import math
import runpy
import statistics
import sys

import internals
import pydantic
import pytest
import torch
from processes import format_flags
from reference import compute_logprobs, record_updates
from tiny_models import SMOLLM2, create_tokenizer, load_model, write_model
from torch.nn.attention import flex_attention
from training import compute_relative_error, get_options, read_jsonl

import rlkit
from experiments.distillation import DistillationConfig, distillation_loss

SMOLLM2_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def teacher_directory(get_tiny_model):
    return get_tiny_model("gemma2", seed=1)


def distill(student, teacher, output_directory, arguments=None, **overrides):
    options = get_options(student, output_directory, teacher_model_name_or_path=teacher, reward_funcs=[], **overrides)
    return rlkit.train(DistillationConfig(**options), loss=distillation_loss, **arguments or {})


def assert_gradient_matches_reference(model_directory, teacher_directory, output_directory):
    options = {"max_steps": 1, "max_grad_norm": 1e9, "temperature": 0.8, "micro_batch_tokens": 50}
    with record_updates() as (rollout, updates):
        run = distill(model_directory, teacher_directory, output_directory, {"rollout": rollout}, **options)
    student = load_model(model_directory)
    teacher = load_model(teacher_directory).requires_grad_(False)
    pairs = [(group.prompt, sample.ids) for group in updates[0]["groups"] for sample in group.samples]
    student_lp = torch.cat([compute_logprobs(student, None, *pair, 0.8) for pair in pairs])
    teacher_lp = torch.cat([compute_logprobs(teacher, None, *pair, 0.8) for pair in pairs])
    log_ratio = student_lp.detach() - teacher_lp
    (log_ratio * student_lp).mean().backward()
    expected = {name: parameter.grad for name, parameter in student.named_parameters()}
    assert compute_relative_error(updates[0]["gradient"], expected) < 1e-4
    assert run.history[0]["teacher_kl"] == pytest.approx(log_ratio.mean().item(), rel=1e-4)


@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])  # bloom supports only the padded layout
@pytest.mark.parametrize("is_student_padded", [False, True])
def test_gradient_matches_reference(
    model_directory, get_tiny_model, tmp_path, monkeypatch, architecture, is_student_padded
):
    if is_student_padded:
        internals.force_padded_layout(monkeypatch)
    assert_gradient_matches_reference(model_directory, get_tiny_model(architecture, seed=1), tmp_path)


@pytest.mark.slow
def test_compiled_gradient_matches_reference(model_directory, teacher_directory, tmp_path, monkeypatch):
    """Trace the GPU path on CPU, with FlexAttention's eager kernels."""
    torch_compile = torch.compile
    internals.force_compilation(monkeypatch)
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: torch_compile(function, dynamic=True, backend="aot_eager")
    )
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    assert_gradient_matches_reference(model_directory, teacher_directory, tmp_path)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_launch_command_lowers_teacher_kl_without_rewards(
    model_directory, teacher_directory, tmp_path, monkeypatch, capsys
):
    options = get_options(model_directory, tmp_path, max_steps=12, prompts_per_step=48, eval_strategy="steps")
    del options["reward_funcs"], options["num_generations"]
    flags = format_flags(options | {"teacher_model_name_or_path": teacher_directory})
    monkeypatch.setattr(sys, "argv", ["distillation", *flags])
    runpy.run_module("experiments.distillation", run_name="__main__")
    divergences = [metrics["teacher_kl"] for metrics in read_jsonl(tmp_path / "metrics.jsonl")]
    assert statistics.mean(divergences[-3:]) < 0.75 * divergences[0]
    assert "All advantages were 0" not in capsys.readouterr().err


def test_teacher_stays_frozen_when_it_is_the_initial_student(model_directory, tmp_path):
    arguments = {"loss": lambda lp, pack, config: (-pack.per_sample(lp), {"shift": lp - pack.lp_frozen["initial"]})}
    options = get_options(model_directory, tmp_path, frozen_models={"initial": model_directory}, learning_rate=1e-2)
    run = rlkit.train(rlkit.Config(**options), **arguments)
    assert run.history[0]["shift"] == pytest.approx(0, abs=1e-6)
    assert run.history[1]["shift"] > 0.01


def test_teacher_with_another_vocabulary_is_refused(model_directory, tmp_path):
    teacher_directory = write_model("qwen3", tmp_path / "teacher", vocab_size=65)
    tokenizer = create_tokenizer()
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(teacher_directory)
    with pytest.raises(rlkit.RunError, match="vocabulary"):
        distill(model_directory, teacher_directory, tmp_path / "run")


def test_teacher_with_padded_embedding_is_accepted(model_directory, get_tiny_model, tmp_path):
    """Sizes of one model family, such as Qwen2.5, share a tokenizer but pad their embeddings differently."""
    run = distill(model_directory, get_tiny_model("llama", vocab_size=80), tmp_path, max_steps=1)
    assert math.isfinite(run.history[0]["teacher_kl"])


@pytest.mark.parametrize("option", [{"beta": 0.1}, {"algorithm": "online_dpo"}])
def test_unused_option_is_refused(option):
    with pytest.raises(pydantic.ValidationError, match=next(iter(option))):
        DistillationConfig(teacher_model_name_or_path="teacher", **option)


@pytest.mark.slow
def test_smollm2_teacher_kl_falls(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "Who wrote Hamlet?"}]}]
    options = {"dataset_name": None, "max_steps": 6, "prompts_per_step": 1, "num_generations": 16}
    options |= {"max_completion_length": 6, "learning_rate": 2e-5}
    run = distill(SMOLLM2, SMOLLM2_TEACHER, tmp_path, {"train_dataset": rows}, **options)
    divergences = [metrics["teacher_kl"] for metrics in run.history]
    assert statistics.mean(divergences[-2:]) < 0.8 * statistics.mean(divergences[:2])
