"""Training stops when the generator's weights differ from the trainer's."""

import pytest
import torch
from faulty_generators import (
    CorruptingGenerator,
    FirstSyncOnlyGenerator,
    LaggingGenerator,
    RepackingGenerator,
    WrongVersionGenerator,
    create_generator,
)
from training import load_saved_weights, run_training

import rlkit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "generator_class, message",
    [
        (FirstSyncOnlyGenerator, "Weight sync failed after step 1"),
        (LaggingGenerator, "Weight sync failed after step 0"),
        (WrongVersionGenerator, "sampled from weight version 'step-0-.*', expected 'step-1-"),
        (CorruptingGenerator, "generator and the trainer disagree at step 1"),
    ],
)
def test_faulty_generator_is_detected(model_directory, tmp_path, generator_class, message, dtype):
    arguments = {"generator": create_generator(model_directory, generator_class, dtype)}
    if generator_class is CorruptingGenerator:  # the log-prob check must also run when all advantages are 0
        arguments["reward_funcs"] = lambda completions: [0] * len(completions)
    with pytest.raises(rlkit.RunError, match=message):
        run_training(model_directory, tmp_path, arguments, bf16=dtype == torch.bfloat16, learning_rate=1e-6)


def test_repacked_layer_is_accepted_with_a_warning(model_directory, tmp_path, capsys):
    generator = create_generator(model_directory, RepackingGenerator)
    run_training(model_directory, tmp_path, {"generator": generator}, max_steps=3)
    assert "Assuming that the engine repacks them" in capsys.readouterr().err


def test_repacked_layer_with_a_constant_checksum_is_detected(model_directory, tmp_path):
    generator = create_generator(model_directory, RepackingGenerator)
    generator.is_frozen = True
    with pytest.raises(rlkit.RunError, match="checksum of layer 1 is 7"):
        run_training(model_directory, tmp_path, {"generator": generator})


def test_load_error_names_an_unknown_tensor(model_directory):
    weights = load_saved_weights(model_directory) | {"unknown.weight": torch.ones(1)}
    with pytest.raises(rlkit.RunError, match="unknown.weight"):
        create_generator(model_directory).load("version", weights.items())


def test_load_error_names_a_missing_tensor(model_directory):
    weights = load_saved_weights(model_directory)
    del weights["model.norm.weight"]
    with pytest.raises(rlkit.RunError, match="model.norm.weight"):
        create_generator(model_directory).load("version", weights.items())
