"""`max_staleness`: rollouts are prefetched, and the loss corrects for the weights that generated them."""

import pytest
from faulty_generators import CorruptingGenerator, FirstSyncOnlyGenerator, WrongVersionGenerator, create_generator
from reference import compute_grpo_loss, compute_logprobs
from step_recorder import record_steps
from tiny_models import load_model
from training import LOGPROB_DIFFERENCE, call_before_step, compute_relative_error, read_jsonl, run_training

import rlkit

STALENESS_OPTIONS = {"max_staleness": 2, "max_steps": 6, "learning_rate": 3e-3}


def load_model_with_weights(model_directory, weights):
    model = load_model(model_directory)
    model.load_state_dict(weights, strict=False)
    return model


def read_prompt_order(run):
    return [(sample["step"], sample["prompt"]) for sample in read_jsonl(run.output_dir / "completions.jsonl")]


def get_logprobs(model, prompt, sample):
    return compute_logprobs(model, None, prompt, sample.ids, 1.0)


@pytest.fixture(scope="module")
def on_policy_prompt_order(model_directory, tmp_path_factory):
    return read_prompt_order(run_training(model_directory, tmp_path_factory.mktemp("on_policy"), max_steps=6))


def test_gradient_is_corrected_with_the_stale_logprobs(model_directory, tmp_path, on_policy_prompt_order):
    options = STALENESS_OPTIONS | {"max_grad_norm": 1e9, "eval_strategy": "steps", "eval_steps": 2}
    with record_steps() as steps:
        run = run_training(model_directory, tmp_path, **options)
    assert [metrics["staleness"] for metrics in run.history] == [0, 1, 2, 2, 2, 2]
    assert run.history[-1][LOGPROB_DIFFERENCE] > 0.05
    assert read_prompt_order(run) == on_policy_prompt_order
    assert len(steps) == 6

    for index, step in enumerate(steps):
        stale_model = load_model_with_weights(model_directory, steps[max(0, index - 2)].weights)
        for group in step.groups:
            for sample in group.samples:
                expected_logprobs = get_logprobs(stale_model, group.prompt, sample).tolist()
                assert sample.logprobs == pytest.approx(expected_logprobs, abs=1e-4)
        model = load_model_with_weights(model_directory, step.weights)
        compute_grpo_loss(get_logprobs, model, model, model, step.groups, run.config).backward()
        expected_gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert compute_relative_error(step.gradient, expected_gradient) < 1e-4


@pytest.mark.parametrize(
    "generator_class, message",
    [
        (FirstSyncOnlyGenerator, "Weight sync failed"),
        (WrongVersionGenerator, "sampled from weight version"),
        (CorruptingGenerator, "disagree"),
    ],
)
def test_faulty_weight_sync_is_detected(model_directory, tmp_path, generator_class, message):
    arguments = {"generator": create_generator(model_directory, generator_class)}
    with pytest.raises(rlkit.RunError, match=message):
        run_training(model_directory, tmp_path, arguments, **STALENESS_OPTIONS)


def test_resume_regenerates_prefetched_prompts(model_directory, tmp_path, on_policy_prompt_order):
    options = STALENESS_OPTIONS | {"save_strategy": "steps", "resume_from_checkpoint": True}
    run_training(model_directory, tmp_path, **options | {"max_steps": 3})
    run = run_training(model_directory, tmp_path, **options)
    assert [metrics["staleness"] for metrics in run.history] == [0, 1, 2, 0, 1, 2]
    assert read_prompt_order(run) == on_policy_prompt_order


def test_batch_with_the_shape_of_a_probe_group_is_prefetched(model_directory, tmp_path):
    options = STALENESS_OPTIONS | {"prompts_per_step": 1, "num_generations": 2, "beta": 0.1, "top_p": 0.9}
    assert run_training(model_directory, tmp_path, **options).history[-1]["staleness"] == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"vllm_enable_sleep_mode": True}, "max_staleness"),
        ({"algorithm": "online_dpo"}, "max_staleness"),
        ({"vllm_structured_outputs_regex": "a"}, "max_staleness"),
        ({"top_k": 5, "temperature": 0.6}, "max_staleness"),
        ({"vllm_engine_kwargs": {"enable_sleep_mode": True}}, "set vllm_enable_sleep_mode directly"),
    ],
)
def test_incompatible_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        rlkit.Config(max_staleness=1, **options)


def test_custom_rollout_is_rejected(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="default rollout"):
        run_training(model_directory, tmp_path, call_before_step(0, print), max_staleness=1)
