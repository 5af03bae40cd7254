"""Checkpoints and model options, as vLLM and server.py load them."""

from contextlib import closing

import pytest
from processes import start_server
from reference import compute_logprobs
from tiny_models import IMAGE_ID, load_model
from training import (
    LOGPROB_DIFFERENCE,
    LOGPROB_TOLERANCE,
    VLLM_OPTIONS,
    get_server_options,
    requires_vllm,
    run_training,
)
from vllm_engines import SERVER_OPTIONS, start_generator

import rlkit

IMAGE_OPTIONS = {"dataset_name": "tasks:create_image_rows", "max_completion_length": 4}
PROCESSOR_KWARGS = {"max_pixels": 28 * 28}


@pytest.mark.vllm
@requires_vllm
def test_vllm_loads_a_checkpoint_directory(model_directory, tmp_path):
    run_training(model_directory, tmp_path, save_strategy="steps", save_steps=1, learning_rate=1e-2)
    checkpoint = str(tmp_path / "checkpoint-1")
    prompt = rlkit.Prompt([3, 12, 13])
    with closing(start_generator(checkpoint, load_format="auto")) as generator:
        ((sample,),) = generator.sample([prompt], rlkit.Sampling(), lambda: None)
    expected = compute_logprobs(load_model(checkpoint), None, prompt, sample.ids, 1.0)
    initial = compute_logprobs(load_model(model_directory), None, prompt, sample.ids, 1.0)
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-2)
    assert sample.logprobs != pytest.approx(initial.tolist(), abs=0.1)


@pytest.mark.vllm
@requires_vllm
def test_colocated_vllm_applies_processor_kwargs(get_tiny_model, tmp_path):
    options = IMAGE_OPTIONS | VLLM_OPTIONS
    run = run_training(get_tiny_model("qwen2_5_vl"), tmp_path, processor_kwargs=PROCESSOR_KWARGS, **options)
    assert_one_token_per_image(run)


@pytest.mark.parametrize(
    "server_options",
    [
        pytest.param({}, marks=pytest.mark.slow, id="transformers"),
        pytest.param(SERVER_OPTIONS, marks=[pytest.mark.vllm, requires_vllm], id="vllm"),
    ],
)
def test_server_applies_processor_kwargs(get_tiny_model, tmp_path, server_options):
    model_directory = get_tiny_model("qwen2_5_vl")
    with start_server(model_directory, tmp_path, processor_kwargs=PROCESSOR_KWARGS, **server_options) as server:
        options = IMAGE_OPTIONS | get_server_options(server.url)
        run = run_training(model_directory, tmp_path / "run", processor_kwargs=PROCESSOR_KWARGS, **options)
        assert_one_token_per_image(run)
        with pytest.raises(rlkit.RunError, match="image|processor"):
            run_training(model_directory, tmp_path / "mismatched", **options)


def assert_one_token_per_image(run):
    assert all(prompt.ids.count(IMAGE_ID) == len(prompt.images) for prompt in run.train_prompts)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < LOGPROB_TOLERANCE
