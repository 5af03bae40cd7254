"""Compatibility with TRL: losses, gradients, reward functions and config files."""

import contextlib
import json
import os
import zlib

import pytest
import torch
import trl.rewards
from processes import PythonProcess, find_free_port, format_flags, start_server
from reference import record_updates
from tasks import create_rows, score_with_ties
from training import (
    compute_relative_error,
    load_saved_weights,
    read_completions,
    read_jsonl,
    requires_vllm,
    run_training,
)
from trl_reference import compute_trl_mini_batch_updates, compute_trl_update

import rlkit

TRL_CONFIG_YAML = """
logging_steps: 20
eval_strategy: steps
save_strategy: steps
save_steps: 500
num_train_epochs: 2000
max_completion_length: 512
run_name: recipe
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
num_generations: 4
bf16: true
gradient_accumulation_steps: 4
beta: 0.004
use_vllm: true
vllm_server_host: 127.0.0.1
vllm_gpu_memory_utilization: 0.3
"""


def score_without_ties(completion_ids, **_):
    return [(zlib.crc32(bytes(ids)) % 1000 + index / 64) / 1000 for index, ids in enumerate(completion_ids)]


def record_second_update(model_directory, output_directory, reward_function, num_generations, **options):
    """Return rlkit's result and the arguments of `compute_trl_update` for step 2, where the KL term is nonzero."""
    with record_updates() as (rollout, updates):
        arguments = {"rollout": rollout, "reward_funcs": reward_function}
        batch_options = {"prompts_per_step": 6, "num_generations": num_generations}
        run = run_training(model_directory, output_directory, arguments, max_grad_norm=1e9, **batch_options, **options)
    result = {"loss": run.history[1]["loss"], "gradient": updates[1]["gradient"]}
    case = {"model_directory": model_directory, "weights": updates[1]["weights"], "groups": updates[1]["groups"]}
    return result, case | options


def assert_same_update(actual, expected):
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4, abs=1e-6)
    assert compute_relative_error(actual["gradient"], expected["gradient"]) < 1e-4


@pytest.mark.parametrize(
    "architecture, overrides",
    [
        ("qwen3", {}),
        ("llama", {"loss_type": "grpo", "beta": 0.2, "temperature": 0.7}),
        ("qwen3", {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.2}),
        ("llama", {"loss_type": "grpo", "scale_rewards": "batch", "importance_sampling_level": "sequence"}),
        ("qwen3", {"mask_truncated_completions": True, "max_completion_length": 60}),
    ],
)
def test_grpo_update_matches_trl(get_tiny_model, tmp_path, architecture, overrides):
    options = {"algorithm": "grpo", "num_generations": 4, "max_completion_length": 24} | overrides
    result, case = record_second_update(get_tiny_model(architecture), tmp_path, score_with_ties, **options)
    assert_same_update(result, compute_trl_update(**case))


@pytest.mark.parametrize(
    "overrides",
    [
        {"adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-3, "weight_decay": 0.5, "max_grad_norm": 0.5},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        pytest.param({"loss_type": "dr_grpo", "beta": 0.2, "num_iterations": 2}, marks=pytest.mark.slow),
    ],
    ids=["dapo_optimizer_options", "gspo", "dr_grpo_two_iterations"],
)
def test_mini_batch_gradients_and_weights_match_trl(get_tiny_model, tmp_path, overrides):
    """Each of the 3 mini-batches has 8 samples, so 2 of the 4 groups span two mini-batches."""
    model_directory = get_tiny_model("llama")
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_completion_length": 24}
    options |= {"adam_epsilon": 1e-5, "max_grad_norm": 1e9, "steps_per_generation": 3} | overrides
    with record_updates() as (rollout, updates):
        arguments = {"rollout": rollout, "reward_funcs": score_without_ties}
        batch_options = {"prompts_per_step": None, "per_device_train_batch_size": 8, "num_generations": 6}
        run = run_training(model_directory, tmp_path, arguments, max_steps=1, **batch_options, **options)
    gradients, weights = compute_trl_mini_batch_updates(model_directory, updates[0]["groups"], **options)
    assert run.history[0]["clip_ratio/region_mean"] > 0
    for update, gradient in zip(updates, gradients, strict=True):
        assert compute_relative_error(update["gradient"], gradient) < 1e-3
    update_size = compute_relative_error(load_saved_weights(model_directory), weights)
    assert compute_relative_error(load_saved_weights(tmp_path), weights) < 1e-3 * update_size


@pytest.mark.slow
@pytest.mark.skipif("TRL_120" not in os.environ, reason="requires TRL_120, a directory that contains TRL 1.20")
def test_online_dpo_update_matches_trl(model_directory, tmp_path):
    results = []
    cases = []
    for loss_type in ("sigmoid", "ipo"):
        options = {"algorithm": "online_dpo", "num_generations": 2, "beta": 0.1, "loss_type": loss_type}
        result, case = record_second_update(model_directory, tmp_path / loss_type, score_without_ties, **options)
        results.append(result)
        cases.append(case)
    torch.save(cases, tmp_path / "cases.pt")
    arguments = ["tests/trl_reference.py", tmp_path / "cases.pt", tmp_path / "results.pt"]
    search_path = os.pathsep.join([os.environ["TRL_120"], os.path.dirname(rlkit.__file__)])
    with PythonProcess(arguments, tmp_path / "log", {"PYTHONPATH": search_path}) as process:
        process.wait_for_exit()
    for result, trl_result in zip(results, torch.load(tmp_path / "results.pt"), strict=True):
        assert trl_result["trl_version"].startswith("1.20")
        assert_same_update(result, trl_result)


@pytest.mark.parametrize("with_math_verify", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trl_reward_functions_work_unmodified(model_directory, tmp_path, with_math_verify):
    functions = [
        trl.rewards.think_format_reward,
        trl.rewards.get_soft_overlong_punishment(10, 5),
        trl.rewards.get_repetition_penalty_reward(2, -1.0),
    ]
    if with_math_verify:
        functions.append(trl.rewards.accuracy_reward)
    arguments = {"reward_funcs": functions, "train_dataset": [row | {"solution": "$1$"} for row in create_rows()]}
    run_training(model_directory, tmp_path, arguments, system_prompt="w1", max_steps=1)
    for sample in read_completions(tmp_path):
        inputs = {"completions": [sample["completion"]], "completion_ids": [sample["completion_ids"]]}
        assert sample["reward"] == pytest.approx(sum(function(**inputs, solution=["$1$"])[0] for function in functions))


@pytest.mark.vllm
@requires_vllm
@pytest.mark.parametrize("vllm_mode, report_to", [("colocate", "null"), ("server", "wandb")])
def test_trl_config_file_trains_with_trl_batch_size(model_directory, tmp_path, vllm_mode, report_to):
    def fail_at_step_3(prompts, trainer_state):
        return [0 / (trainer_state.global_step - 2)] * len(prompts)

    port = find_free_port()
    options = {"output_dir": tmp_path / "run", "vllm_mode": vllm_mode, "vllm_server_port": port, "report_to": report_to}
    config_path = tmp_path / "config.yaml"
    config_path.write_text(TRL_CONFIG_YAML + "".join(f"{key}: {value}\n" for key, value in options.items()))
    flags = {
        "config": str(config_path),
        "model_name_or_path": model_directory,
        "dataset_name": "tasks:create_rows",
        "reward_funcs": "tasks:score_even_tokens",
    }
    with contextlib.ExitStack() as stack:
        if vllm_mode == "server":
            server_options = {"port": port, "use_vllm": True, "dtype": "bfloat16", "enforce_eager": True}
            stack.enter_context(start_server(model_directory, tmp_path, **server_options))
        with pytest.raises(rlkit.RunError, match="ZeroDivisionError"):
            rlkit.train(rlkit.parse_args(format_flags(flags)), reward_funcs=fail_at_step_3)
    assert [metrics["step"] for metrics in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 2]
    state = json.loads((tmp_path / "run/checkpoint-2/state.json").read_text())
    assert state["position"] == 2 * 4  # 4 * 4 samples per step, in groups of 4
