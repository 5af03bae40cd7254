"""The benchmark runner and its chart."""

import json
import os

import pytest
from processes import PythonProcess
from training import read_jsonl

pytestmark = pytest.mark.slow
requires_trl_120 = pytest.mark.skipif(
    "TRL_120" not in os.environ, reason="requires TRL_120, a directory that contains TRL 1.20"
)


def run_benchmark(entries, output_directory, step_count=12):
    arguments = ["-m", "experiments.bench", *entries, "--steps", step_count, "--directory", output_directory]
    with PythonProcess(arguments, output_directory / "log") as process:
        process.wait_for_exit()
    return read_jsonl(output_directory / "results.jsonl")


def measure_in_process(entries, output_directory, step_count=12):
    from experiments.bench.__main__ import measure_entry, write_workloads

    write_workloads(entries, output_directory)
    return [measure_entry(entry, step_count, output_directory) for entry in entries]


@pytest.mark.parametrize(
    "measure_entries, entries",
    [
        (measure_in_process, ["tiny:rlkit,max_staleness=1", "tiny:trl"]),
        pytest.param(run_benchmark, ["tiny-pairs:rlkit", "tiny-pairs:trl,micro_batch=2"], marks=requires_trl_120),
    ],
    ids=["grpo", "online_dpo"],
)
def test_both_trainers_get_the_same_workload(tmp_path, measure_entries, entries):
    rlkit_result, trl_result = measure_entries(entries, tmp_path)
    assert len(rlkit_result["each_step_s"]) == 10
    assert len(trl_result["each_step_s"]) == 10
    assert rlkit_result["mean_length"] == pytest.approx(trl_result["mean_length"], rel=0.3)


def test_environment_workload_has_three_turns_in_both_trainers(tmp_path):
    entries = ["tiny-environment:rlkit", "tiny-environment:trl"]
    rlkit_result, trl_result = measure_in_process(entries, tmp_path, step_count=4)
    result_token_count = 2 * 16  # TRL's lengths include the tool results
    assert rlkit_result["mean_length"] == pytest.approx(3 * 12, rel=0.4)
    assert trl_result["mean_length"] - result_token_count == pytest.approx(3 * 12, rel=0.4)


def test_gsm8k_workload_runs_in_both_trainers(tmp_path, model_directory, monkeypatch):
    """Its model and dataset are replaced by local ones."""
    from experiments.bench import __main__ as bench

    dataset_path = tmp_path / "train.jsonl"
    rows = [{"question": f"w{index} w1", "answer": f"#### {index}"} for index in range(8)]
    dataset_path.write_text("\n".join(map(json.dumps, rows)))
    options = bench.get_options("gsm8k", tmp_path)
    options |= {"model_name_or_path": model_directory, "dataset_name": str(dataset_path), "dataset_config": None}
    options |= {"prompts_per_step": 2, "max_completion_length": 8}
    monkeypatch.setattr(bench, "get_options", lambda *_: options)
    rlkit_result, trl_result = measure_in_process(["gsm8k:rlkit", "gsm8k:trl"], tmp_path, step_count=4)
    assert len(rlkit_result["each_step_s"]) == len(trl_result["each_step_s"]) == 2
    assert rlkit_result["mean_length"] == pytest.approx(trl_result["mean_length"], rel=0.3)


def test_image_workload_has_the_specified_completion_length(tmp_path):
    (result,) = measure_in_process(["tiny-pictures:rlkit"], tmp_path)
    assert result["mean_length"] == pytest.approx(12, rel=0.3)


def test_chart_compares_the_fastest_trl_entry_with_default_rlkit():
    from experiments.bench import chart

    step_seconds = {
        "a:trl,micro_batch=8,vllm_gpu_memory_utilization=0.2,max_steps=3": 6,
        "a:trl,micro_batch=4": 9,
        'a:trl,preset="default"': 1,
        "a:rlkit,warm_up=1": 3,
        "a:rlkit,use_peft=true": 1,
        "a:rlkit,max_staleness=2": 2,
        "b:rlkit": 1,
    }
    step_times = chart.get_step_times([{"entry": entry, "step_s": value} for entry, value in step_seconds.items()])
    (axes,) = chart.create_chart(step_times).axes
    assert [bar.get_width() for bar in axes.patches] == [1, 2, 3]
    assert [text.get_text() for text in axes.texts] == [
        "6.00 s per step",
        "2.00x, 3.00 s per step",
        "3.00x, 2.00 s per step",
    ]
