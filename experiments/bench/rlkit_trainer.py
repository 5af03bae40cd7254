"""rlkit's side of the benchmark."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import rlkit
from experiments.bench import workloads
from rlkit import Group, Prompt, Row, Run, Sampling

REPOSITORY_ROOT = Path(__file__).parents[2]


def start_server(options: Row, cleanup: ExitStack) -> Row:
    command = [sys.executable, str(REPOSITORY_ROOT / "server.py"), "--model", options["model_name_or_path"]]
    command += ["--port", "0", "--max_model_len", str(options["vllm_max_model_length"])]
    command += ["--gpu_memory_utilization", "0.25"]
    server = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    cleanup.callback(server.terminate)
    url = next(line for line in server.stdout or () if " at http" in line).split()[-1]
    return {"vllm_mode": "server", "vllm_server_base_url": url}


def create_length_controlled_rollout(at_limit: int, cleanup: ExitStack) -> rlkit.RolloutFunction:
    """Keep the completion lengths constant. From step `at_limit`, every sample reaches the length limit."""

    def rollout(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        if run.step == 0 and not run.config.use_peft:
            hook = register_optimizer_step_pre_hook(lambda *_: workloads.zero_length_gradients(run.optimizer.masters))
            cleanup.enter_context(hook)
        if run.step + 1 == at_limit:
            workloads.suppress_eos(run.optimizer.masters)
            workloads.suppress_eos(dict(run.model.named_parameters()))
            run.weight_sync.sync_weights(run.step)
        return rlkit.sample_and_score(run, prompts, sampling)

    return rollout


def measure_steps(
    is_served: bool, warm_up: int, turn_count: int, at_limit: int = 0, extras: bool = False, **options: Any
) -> Row:
    """`extras` adds a reward model, an evaluation on the training prompts, and a checkpoint."""
    step_count = options["max_steps"]
    is_synthetic = options["reward_funcs"][0].startswith(workloads.__name__)
    options["max_steps"] += options.get("max_staleness", 0)  # so that every timed step prefetches
    options["save_strategy"] = "steps" if extras else "no"
    if extras:
        options["reward_model_name_or_path"] = options["model_name_or_path"] + "-reward"
        options |= {"eval_strategy": "steps", "eval_steps": step_count, "eval_dataset_name": options["dataset_name"]}
    end_times = []
    graph_counts = []
    memory_mib = []

    def record_step(*_: object) -> None:
        end_times.append(time.time())
        graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        sizes = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss)
        memory_mib.append([size // 2**20 for size in sizes])

    with ExitStack() as cleanup:
        cleanup.enter_context(register_optimizer_step_post_hook(record_step))
        arguments: Row = {}
        if is_served:
            options |= start_server(options, cleanup)
        if turn_count > 1:
            from experiments.bench import environment

            arguments = environment.get_rlkit_arguments(options["model_name_or_path"], turn_count)
        elif at_limit or options["learning_rate"] > workloads.LEARNING_RATE and is_synthetic:
            arguments["rollout"] = create_length_controlled_rollout(at_limit, cleanup)
        run = rlkit.train(rlkit.Config(**options), **arguments)
    steps = run.history[warm_up:step_count]

    def get_mean(key: str) -> float:
        return statistics.mean(metrics.get(key) or 0 for metrics in steps)

    return {
        "end_times": end_times[:step_count],
        "generate_s": get_mean("time/generation"),
        "rewards_s": get_mean("time/rewards"),
        "update_s": get_mean("time/update"),
        "sync_s": get_mean("time/sync"),
        "sync_mb": get_mean("sync_bytes") / 1e6,
        "mean_length": get_mean("completions/mean_length"),
        "constant_groups": get_mean("frac_reward_zero_std"),
        "logp_difference": get_mean("sampling/sampling_logp_difference/mean"),
        "phase_s": {name: round(seconds, 3) for name, seconds in run.watchdog.phase_seconds.items()},
        "recompiled_steps": [x + 1 for x in range(1, len(graph_counts)) if graph_counts[x] > graph_counts[x - 1]],
        "allocated_reserved_host_mib": memory_mib[warm_up :: max(1, step_count // 4)] + memory_mib[-1:],
    }
