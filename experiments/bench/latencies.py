"""Time the phases other than training steps, at two sizes each: `python -m experiments.bench.latencies`.

The figures are phase times of real runs of SmolLM2-135M-Instruct, or of SmolVLM-256M-Instruct with one tile per image.
"""

import json
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import rlkit
from experiments.bench.workloads import create_image

WORDS = "a farmer sells 12 eggs and buys three more boxes at half the usual price".split()  # noqa: SIM905
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_OPTIONS: dict[str, Any] = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward_funcs": "experiments.bench.workloads:score_graded",
    "system_prompt": "Be brief.",
    "max_completion_length": 12,
    "prompts_per_step": 2,
    "max_steps": 1,
    "save_strategy": "no",
}


def time_phases(label: str, phase_names: list[str], options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = rlkit.train(rlkit.Config.model_validate(DEFAULT_OPTIONS | {"output_dir": directory} | options))
    times = ", ".join(f"{name} {run.watchdog.phase_seconds[name]:.2f} s" for name in phase_names)
    print(f"{label}: {times}; peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


def time_in_subprocess(label: str, phase_names: list[str], **options: Any) -> None:
    """Each run gets its own process, so that it has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(time_phases, label, phase_names, options).result()


def write_prompts(directory: str, count: int, has_images: bool = False) -> str:
    rng = random.Random(0)
    path = Path(directory, f"{count}-{has_images}.jsonl")
    with path.open("w") as file:
        for index in range(count):
            row = {"prompt": " ".join(rng.choices(WORDS, k=4 if has_images else 40))}
            if has_images:
                row["image"] = f"{directory}/{index}.jpg"
                create_image(rng).save(row["image"])
            print(json.dumps(row), file=file)
    return str(path)


def main() -> None:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, rlkit.__file__, "--help"], capture_output=True, check=True)
    print(f"--help: {time.perf_counter() - start_time:.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for count in (100, 1000):
            time_in_subprocess(
                f"{count} images",
                ["data loading", "generation", "update"],
                model_name_or_path=VISION_MODEL,
                processor_kwargs={"do_image_splitting": False},
                dataset_name=write_prompts(directory, count, has_images=True),
                prompts_per_step=count // 100,
            )
        for count in (100_000, 1_000_000):
            path = write_prompts(directory, count)
            time_in_subprocess(f"{count} prompts", ["data loading", "model loading"], dataset_name=path)
        for count in (32, 320):
            path = write_prompts(directory, count)
            options: dict[str, Any] = {"eval_dataset_name": path, "eval_strategy": "steps", "max_steps": 0}
            options |= {"dataset_name": path, "reward_model_name_or_path": REWARD_MODEL}
            time_in_subprocess(f"{count} evaluation prompts", ["evaluation", "rewards"], **options)
        for use_peft in (True, False):
            options = {
                "output_dir": f"{directory}/{use_peft}",
                "resume_from_checkpoint": True,
                "save_strategy": "steps",
            }
            for phase_names in (["checkpoint", "model export"], ["checkpoint loading"]):
                time_in_subprocess(f"{use_peft=}", phase_names, dataset_name=path, use_peft=use_peft, **options)


if __name__ == "__main__":
    main()
