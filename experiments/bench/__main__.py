"""Time rlkit and TRL in turn on one machine.

    python -m experiments.bench math:rlkit math:trl,micro_batch=16 context:rlkit context:trl
    python -m experiments.bench quickstart:rlkit quickstart:trl,micro_batch=16
    python -m experiments.bench gsm8k:rlkit gsm8k:trl,micro_batch=64

Each entry is WORKLOAD:TRAINER[,key=JSON...] and runs in its own process. The trainers are `rlkit`, `served` (rlkit with
server.py on the same GPU) and `trl`. Keys are that trainer's options, or arguments of `measure_steps` in
rlkit_trainer.py or trl_trainer.py. `warm_up` is the number of untimed steps, and `free_gib` makes another process
occupy the rest of the GPU. The `pairs` workloads use Online DPO, for which TRL_120 names a directory with TRL 1.20.

A step's time is the wall clock between consecutive optimizer steps, with no added GPU synchronization. Peak memory
excludes a server's.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

import rlkit
from experiments.bench import rlkit_trainer, workloads
from rlkit import Row

CONFIG_WORKLOADS = {
    "quickstart": rlkit_trainer.REPOSITORY_ROOT / "configs/grpo.yaml",
    "gsm8k": Path(__file__).with_name("gsm8k.yaml"),
}
OCCUPY_GPU_SCRIPT = """import sys, torch
allocation = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def get_options(workload_name: str, directory: Path) -> Row:
    if workload_name not in CONFIG_WORKLOADS:
        return workloads.get_options(workload_name, directory)
    config: rlkit.Config = rlkit.parse_args(["--config", str(CONFIG_WORKLOADS[workload_name])])
    return {key: getattr(config, key) for key in config.model_fields_set if "eval" not in key and "log" not in key}


def occupy_gpu(free_gib: float, cleanup: ExitStack) -> None:
    command = [sys.executable, "-c", OCCUPY_GPU_SCRIPT, str(int(free_gib * rlkit.GIB))]
    process = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"The GPU has less than {free_gib} GiB free.")


def measure_entry(entry: str, step_count: int, directory: Path) -> Row:
    workload_name, trainer, *pairs = re.split(r":(?=rlkit|served|trl)|,(?=\w+=)", entry)
    overrides = {key: json.loads(value) for key, _, value in (pair.partition("=") for pair in pairs)}
    options = get_options(workload_name, directory) | {"max_steps": overrides.pop("max_steps", step_count)}
    warm_up = overrides.pop("warm_up", 2)
    workload = workloads.WORKLOADS.get(workload_name)
    turn_count = workload.turn_count if workload else 1
    with ExitStack() as cleanup:
        options["output_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        if "free_gib" in overrides:
            occupy_gpu(overrides.pop("free_gib"), cleanup)
        start_time = time.time()
        if trainer == "trl":
            from experiments.bench import trl_trainer

            result = trl_trainer.measure_steps(options, warm_up, turn_count, **overrides)
        else:
            result = rlkit_trainer.measure_steps(trainer == "served", warm_up, turn_count, **options | overrides)
    end_times = [start_time, *result.pop("end_times")]
    durations = [round(end - start, 3) for start, end in itertools.pairwise(end_times[warm_up:])]
    has_gpu = torch.cuda.is_available()
    return {
        "entry": entry,
        "step_s": statistics.mean(durations),
        "each_step_s": durations,
        "first_step_s": end_times[1] - psutil.Process().create_time(),
        **result,
        "peak_gib": torch.cuda.max_memory_allocated() / rlkit.GIB if has_gpu else 0,
        "machine": torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} cores",
        **{name: version(name) for name in ("torch", "transformers")},
    }


def write_workloads(entries: list[str], directory: Path) -> None:
    for name in sorted({entry.partition(":")[0] for entry in entries} - CONFIG_WORKLOADS.keys()):
        workloads.write_workload(name, directory)
        if any(entry.startswith(f"{name}:") and "extras" in entry for entry in entries):
            model_directory = directory / workloads.WORKLOADS[name].model_name
            workloads.write_reward_model(model_directory, Path(f"{model_directory}-reward"))


def get_environment(entry: str) -> dict[str, str]:
    paths = [os.environ.get("TRL_120") if "pairs:trl" in entry else None, os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_entries(entries: list[str], step_count: int, directory: Path) -> None:
    """Every stage is a subprocess, so that this process holds no GPU memory."""
    directory.mkdir(parents=True, exist_ok=True)
    results_path = directory / "results.jsonl"
    results_path.touch()
    earlier_count = len(results_path.read_text().splitlines())
    command = [sys.executable, "-m", "experiments.bench", "--steps", str(step_count), "--directory", str(directory)]
    subprocess.run([*command, "--stage", "write", *entries], check=True)
    failed_entries = []
    for entry in entries:
        if subprocess.run([*command, "--stage", "measure", entry], env=get_environment(entry)).returncode:
            failed_entries.append(entry)
    print(f"{'entry':<52} {'step s':>7} {'generation':>10} {'mean length':>11} {'peak GiB':>8}")
    for result in map(json.loads, results_path.read_text().splitlines()[earlier_count:]):
        print("{entry:<52} {step_s:>7.2f} {generate_s:>10.2f} {mean_length:>11.0f} {peak_gib:>8.1f}".format(**result))
    sys.exit(f"Failed: {failed_entries}" if failed_entries else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="+")
    parser.add_argument("--steps", type=int, default=10, help="including 2 of warm-up")
    parser.add_argument("--directory", type=Path, default=Path("runs/bench"), help="for models and results.jsonl")
    parser.add_argument("--stage", choices=["write", "measure"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stage == "write":
        write_workloads(args.entries, args.directory)
    elif args.stage == "measure":
        result = measure_entry(args.entries[0], args.steps, args.directory)
        with open(args.directory / "results.jsonl", "a") as file:
            print(json.dumps(result), file=file)
    else:
        run_entries(args.entries, args.steps, args.directory)


if __name__ == "__main__":
    main()
