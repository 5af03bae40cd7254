"""Train rlkit and TRL with the same hyperparameters, and plot held-out reward against steps and against seconds.

    python -m experiments.bench.learning --config largest.yaml --seeds 1 2 --micro_batch 8 --out learning.png

Both trainers keep fp32 weights and get the same rendered prompts. One evaluator decodes greedily from a copy of each
trainer's weights. The seconds start with the first step, and exclude the evaluations. TRL receives only the options in
`trl_trainer.get_trl_options` and the seed, so leave the others, such as the schedule and LoRA, at their defaults.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from matplotlib.figure import Figure

import rlkit
from experiments.bench import trl_trainer
from rlkit import Config, Group, Prompt, Row, Run, Sampling

COLORS = {"rlkit": "#1f77b4", "TRL": "#7f7f7f"}
EVAL_BATCH_SIZE = 64


class CurveRecorder:
    """Owns the evaluator's model and the training clock."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.model_name_or_path, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(config.model_name_or_path, dtype=torch.float32)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.rows = self.render_rows(config.dataset_test_split)
        self.points: list[Row] = []
        self.training_seconds = 0.0
        self.resume_time = 0.0

    def render_rows(self, split_name: str) -> list[Row]:
        split = rlkit.read_split(split_name, str(self.config.dataset_name), split_name, self.config)
        rows = rlkit.validate_rows(split.rows, split.label, self.config, {})
        options = self.config.chat_template_kwargs
        return [row | {"prompt": rlkit.render_prompt(row, self.tokenizer, options).text} for row in rows]

    def record_if_due(self, step: int, model: transformers.PreTrainedModel) -> None:
        if step % (self.config.eval_steps or self.config.logging_steps) and step != self.config.max_steps:
            return
        if self.points:
            self.training_seconds += time.perf_counter() - self.resume_time
        self.model.load_state_dict(model.state_dict())
        scores = [score for rows in itertools.batched(self.rows, EVAL_BATCH_SIZE) for score in self.score_rows(rows)]
        self.points.append({"step": step, "seconds": self.training_seconds, "reward": statistics.mean(scores)})
        self.resume_time = time.perf_counter()

    def score_rows(self, rows: tuple[Row, ...]) -> list[float]:
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        inputs = self.tokenizer(columns.pop("prompt"), padding=True, return_tensors="pt").to(self.model.device)
        ids = self.model.generate(**inputs, do_sample=False, max_new_tokens=self.config.max_completion_length)
        completions = self.tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return rlkit.import_function(self.config.reward_funcs[0])(completions=completions, **columns)


def train_with_rlkit(config: Config, recorder: CurveRecorder) -> None:
    def record_and_sample(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
        recorder.record_if_due(run.step, run.model)
        return rlkit.sample_and_score(run, prompts, sampling)

    # An extra step, so that the last point is recorded before the model is saved.
    overrides = {"max_steps": (config.max_steps or 0) + 1, "eval_strategy": "no", "eval_steps": None}
    rlkit.train(config.model_copy(update=overrides | {"save_strategy": "no"}), rollout=record_and_sample)


def train_with_trl(config: Config, recorder: CurveRecorder, micro_batch: int) -> None:
    class RecordingCallback(transformers.TrainerCallback):
        def on_step_end(self, args: object, state: Any, control: object, model: Any, **_: object) -> None:
            recorder.record_if_due(state.global_step, model)

        on_train_begin = on_step_end

    options = trl_trainer.get_trl_options(config, micro_batch, "tuned") | {"seed": config.seed}
    arguments = {
        "train_dataset": datasets.Dataset.from_list(recorder.render_rows(config.dataset_train_split)),
        "reward_funcs": rlkit.import_function(config.reward_funcs[0]),
        "callbacks": [RecordingCallback()],
    }
    trl_trainer.create_trainer(config, options, arguments).train()


def measure_curve(config: Config, trainer: str, seed: int, micro_batch: int) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        config = config.model_copy(update={"seed": seed, "output_dir": directory})
        recorder = CurveRecorder(config)
        if trainer == "rlkit":
            train_with_rlkit(config, recorder)
        else:
            train_with_trl(config, recorder, micro_batch)
    return {"trainer": trainer, "seed": seed, "points": recorder.points}


def plot_curves(curves: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharey=True)
    for axes, key in zip(panels, ("step", "seconds"), strict=True):
        lines = {}
        for curve in curves:
            coordinates = [[point[name] for point in curve["points"]] for name in (key, "reward")]
            (lines[curve["trainer"]],) = axes.plot(*coordinates, color=COLORS[curve["trainer"]], marker=".")
        axes.set(xlabel=key, ylim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(lines.values(), lines.keys(), frameon=False, loc="lower right")
    panels[0].set(ylabel="held-out reward")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--micro_batch", type=int, default=8, help="TRL's per_device_train_batch_size")
    parser.add_argument("--out", type=Path, default=Path("learning.png"), help="the points go to a .json beside it")
    args, config_flags = parser.parse_known_args()
    config: Config = rlkit.parse_args(config_flags)
    if not config.max_steps:
        parser.error("max_steps is required")
    curves = []
    for seed, trainer in itertools.product(args.seeds, COLORS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            curves.append(pool.submit(measure_curve, config, trainer, seed, args.micro_batch).result())
        args.out.with_suffix(".json").write_text(json.dumps(curves))
    plot_curves(curves).savefig(args.out, dpi=130)


if __name__ == "__main__":
    main()
