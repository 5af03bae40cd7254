"""Logging to wandb, in offline mode."""

import json
import shutil
import struct
import time

import pytest
from training import run_training

FILE_HEADER_BYTES = 7
RECORD_HEADER_BYTES = 7  # checksum (4), length (2), type (1)
BLOCK_BYTES = 2**15
FINAL_FRAGMENT_TYPES = (1, 4)  # FULL and LAST


def iterate_log_records(data):
    """Parse a .wandb file, which is a LevelDB log: fixed-size blocks of record fragments."""
    offset = FILE_HEADER_BYTES
    record = b""
    while offset + RECORD_HEADER_BYTES <= len(data):
        length, fragment_type = struct.unpack_from("<HB", data, offset + 4)
        offset += RECORD_HEADER_BYTES
        record += data[offset : offset + length]
        offset += length
        remaining_block_bytes = -offset % BLOCK_BYTES
        if remaining_block_bytes < RECORD_HEADER_BYTES:
            offset += remaining_block_bytes
        if fragment_type in FINAL_FRAGMENT_TYPES:
            yield record
            record = b""


def iterate_history(path):
    from wandb.proto import wandb_internal_pb2

    for data in iterate_log_records(path.read_bytes()):
        items = wandb_internal_pb2.Record.FromString(data).history.item
        yield {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_resumed_run_logs_each_step_once_with_a_completions_table(model_directory, tmp_path):
    options = {
        "report_to": "wandb",
        "logging_steps": 1,
        "prompts_per_step": 5,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": None,
        "resume_from_checkpoint": True,
    }
    run_training(model_directory, tmp_path, max_steps=3, **options)
    shutil.rmtree(tmp_path / "checkpoint-3")  # simulate a crash after step 3 was logged
    time.sleep(1)  # wandb's directory names have a resolution of one second
    run = run_training(model_directory, tmp_path, max_steps=6, **options)

    first_path, second_path = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first_path.name == second_path.name  # the name contains the run id
    history = [*iterate_history(first_path), *iterate_history(second_path)]
    logged_rewards = [(metrics["step"], metrics["reward"]) for metrics in history if "reward" in metrics]
    assert logged_rewards == [(metrics["step"], metrics["reward"]) for metrics in run.history]
    table = json.loads(next(tmp_path.glob("wandb/offline-run-*/files/media/table/*.json")).read_text())
    assert table["columns"] == ["prompt", "completion", "reward", "advantage"]
    assert len(table["data"]) == 20
