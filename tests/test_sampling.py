"""Sampling with the transformers generator: seeds, distribution and stop conditions."""

import pytest
import torch
import transformers
from reference import compare_gradients, get_samples
from tasks import create_rows
from tiny_models import EOS_ID, VOCABULARY, load_model, write_model
from training import LOGPROB_DIFFERENCE, read_completions, run_training


def test_samples_are_distinct_and_determined_by_the_seed(model_directory, tmp_path):
    def generate_completions(name, seed):
        run_training(model_directory, tmp_path / name, {"train_dataset": create_rows()[:1]}, seed=seed, learning_rate=0)
        return [tuple(sample["completion_ids"]) for sample in read_completions(tmp_path / name)]

    completions = generate_completions("first", seed=1)
    assert generate_completions("same_seed", seed=1) == completions
    completions += generate_completions("other_seed", seed=2)
    assert len(set(completions)) > 0.9 * len(completions)


def test_token_frequencies_follow_the_temperature_and_ignore_the_generation_config(tmp_path):
    model_directory = write_model("qwen3", tmp_path / "model")
    transformers.GenerationConfig(do_sample=True, top_k=1, eos_token_id=EOS_ID).save_pretrained(model_directory)
    options = {"num_generations": 4000, "max_completion_length": 1, "prompts_per_step": 1, "max_steps": 1}
    run_training(model_directory, tmp_path / "run", temperature=0.5, **options)
    samples = read_completions(tmp_path / "run")
    logits = load_model(model_directory)(torch.tensor([samples[0]["prompt_ids"]])).logits[0, -1]
    token_ids = torch.tensor([sample["completion_ids"][0] for sample in samples])
    frequencies = token_ids.bincount(minlength=len(VOCABULARY)) / 4000
    assert (frequencies - (logits / 0.5).softmax(0)).abs().sum() < 0.12


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"top_p": 0.5, "temperature": 0.7}, {"min_p": 0.3}, {"repetition_penalty": 1.5}],
    ids="-".join,
)
def test_generator_and_trainer_logprobs_agree_for_each_sampling_option(model_directory, tmp_path, options):
    run = run_training(model_directory, tmp_path, **options)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < 1e-5


def test_sample_ends_with_its_first_stop_string(model_directory, tmp_path):
    stop_strings = ["w7", "w8 w"]
    run = run_training(model_directory, tmp_path, stop=stop_strings, max_completion_length=40)
    for sample in read_completions(tmp_path):
        ids = sample["completion_ids"]
        prefixes = [run.processor.decode(ids[:length]) for length in range(1, len(ids) + 1)]
        has_stop = [any(stop in prefix for stop in [*stop_strings, "<eos>"]) for prefix in prefixes]
        assert not any(has_stop[:-1])
        assert has_stop[-1] or len(ids) == 40


def test_all_eos_tokens_stop_generation_and_are_trained_when_equal_to_padding(tmp_path):
    second_eos_id = 20
    model_directory = write_model("qwen3", tmp_path / "model", pad_token_id=EOS_ID)
    transformers.GenerationConfig(eos_token_id=[second_eos_id], pad_token_id=EOS_ID).save_pretrained(model_directory)
    _, updates, gradient_error = compare_gradients(model_directory, tmp_path / "run", max_completion_length=200)
    samples = get_samples(updates[0]["groups"])
    assert gradient_error < 1e-4
    assert {sample.ids[-1] for sample in samples} == {EOS_ID, second_eos_id}
    assert all({EOS_ID, second_eos_id}.isdisjoint(sample.ids[:-1]) for sample in samples)
