"""Plot benchmark results: `python -m experiments.bench.chart runs/bench/results.jsonl --out speed.png`.

Each workload that was timed with both trainers gets a row, with TRL's `tuned-bf16` preset at its fastest entry.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

TRL_LABEL = "TRL, tuned"
RLKIT_LABEL = "rlkit"
SERIES = {  # the pattern of each label's entries, and its color
    TRL_LABEL: (r"trl(,(micro_batch|vllm_gpu_memory_utilization|vllm_enable_sleep_mode)=[\w.]+)*", "#a6a6a6"),
    RLKIT_LABEL: (r"rlkit", "#1f77b4"),
    "rlkit with max_staleness (off-policy)": (r"rlkit,max_staleness=[1-9]", "#9ecae9"),
}


def get_step_times(results: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Return seconds by workload and label: TRL's fastest result, and rlkit's latest."""
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        workload, _, trainer = re.sub(r",(max_steps|warm_up)=\d+", "", result["entry"]).partition(":")
        for label, (pattern, _) in SERIES.items():
            if re.fullmatch(pattern, trainer):
                previous = times[workload].get(label, result["step_s"])
                times[workload][label] = min(previous, result["step_s"]) if label == TRL_LABEL else result["step_s"]
    return {workload: values for workload, values in times.items() if TRL_LABEL in values and RLKIT_LABEL in values}


def create_chart(times: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(8, 1.1 + 0.85 * len(times)), layout="constrained")
    axes = figure.subplots()
    workloads = sorted(times, key=lambda name: times[name][RLKIT_LABEL] / times[name][TRL_LABEL])
    for offset, (label, (_, color)) in enumerate(SERIES.items(), -1):
        names = [name for name in workloads if label in times[name]]
        if not names:
            continue
        positions = [workloads.index(name) + 0.28 * offset for name in names]
        speedups = [times[name][TRL_LABEL] / times[name][label] for name in names]
        texts = [f"{times[name][label]:.2f} s per step" for name in names]
        if label != TRL_LABEL:
            texts = [f"{speedup:.2f}x, {text}" for speedup, text in zip(speedups, texts, strict=True)]
        axes.bar_label(axes.barh(positions, speedups, 0.26, color=color, label=label), texts, padding=4, fontsize=9)
    axes.set(yticks=range(len(workloads)), yticklabels=workloads, xlabel="speedup over TRL")
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(SERIES))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path("speed.png"))
    args = parser.parse_args()
    try:
        times = get_step_times([json.loads(line) for line in args.results.read_text().splitlines()])
        if not times:
            raise ValueError(f"No workload in {args.results} was timed with both trainers.")
        create_chart(times).savefig(args.out, dpi=130)
    except (OSError, ValueError) as error:
        sys.exit(f"chart: {error}")


if __name__ == "__main__":
    main()
