"""Draw learning curves: `python -m experiments.plot runs/a runs/b --metric eval_reward reward --out curve.png`.

Runs whose options differ only in `seed` and `run_name` become one line, their mean, with a minimum-to-maximum band.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from ruamel.yaml import YAML


def read_curve(directory: Path, metric: str) -> dict[int, float]:
    path = directory / ("eval.jsonl" if metric.startswith("eval_") else "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # an active run's last line may be partial
    curve = {row["step"]: row[metric] for row in map(json.loads, lines) if row.get(metric) is not None}
    if not curve:
        print(f"plot: {directory} has no '{metric}'.", file=sys.stderr)
    return curve


def group_by_options(directories: list[Path]) -> dict[str, list[Path]]:
    """Group the runs that differ only in their seed, under the name of each group's first run."""
    groups = defaultdict(list)
    for directory in directories:
        options = YAML(typ="safe").load(directory / "config.yaml")
        hook_names = json.loads((directory / "run.json").read_text())["parts"]
        key = repr(options | hook_names | {"seed": 0, "run_name": None})
        groups[key].append((options["run_name"] or directory.name, directory))
    directories_by_label: dict[str, list[Path]] = {}
    for runs in groups.values():
        first_name, first_directory = runs[0]
        label = str(first_directory) if first_name in directories_by_label else first_name
        directories_by_label[label] = [directory for _, directory in runs]
    return directories_by_label


def plot(directories: list[Path], metrics: list[str]) -> Figure:
    figure = Figure(figsize=(5 * len(metrics), 3.4), layout="constrained")
    panels: Any = figure.subplots(1, len(metrics), squeeze=False)[0]
    directories_by_label = group_by_options(list(map(Path, directories)))
    for axes, metric in zip(panels, metrics, strict=True):
        lines = []
        labels = []
        for label, seed_directories in directories_by_label.items():
            curves = [curve for directory in seed_directories if (curve := read_curve(directory, metric))]
            if not curves:
                continue
            steps = sorted(set(curves[0]).intersection(*curves))
            values = [[curve[step] for curve in curves] for step in steps]
            lines += axes.plot(steps, list(map(statistics.mean, values)), marker="o" if len(steps) < 12 else "")
            minimums = list(map(min, values))
            maximums = list(map(max, values))
            axes.fill_between(steps, minimums, maximums, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
            labels.append(label.replace("$", r"\$") + (f" ({len(curves)} seeds)" if len(curves) > 1 else ""))
        if not lines:
            raise ValueError(f"No run has '{metric}'. The names are the keys in metrics.jsonl and eval.jsonl.")
        axes.set(xlabel="step", ylabel=metric.replace("$", r"\$"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(lines, labels, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--metric", nargs="+", default=["reward"])
    parser.add_argument("--out", type=Path, default=Path("curve.png"))
    args = parser.parse_args()
    try:
        plot(args.directories, args.metric).savefig(args.out, dpi=130)
    except (OSError, ValueError) as error:
        sys.exit(f"plot: {error}")


if __name__ == "__main__":
    main()
