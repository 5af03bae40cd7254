"""Evaluation never uses training rows by accident."""

import json
import re

import datasets
import pytest
from training import run_training

import rlkit

ROWS = [{"prompt": f"w{index}", "number": index} for index in range(10)]
OVERLAP_ERROR = r"(?i)overlap|share|same|also|eval_dataset_name"


def write_jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def get_rows_ignoring_split(split):
    return ROWS


@pytest.fixture(autouse=True)
def create_data_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_jsonl(tmp_path / "d.jsonl", ROWS)


@pytest.fixture
def load_splits(model_directory):
    """Return a function that maps options to the `number` column of the training and the evaluation rows."""

    def load(dataset_name, train_split="train", test_split="test", **options):
        options |= {"dataset_name": dataset_name, "dataset_train_split": train_split, "dataset_test_split": test_split}
        run = run_training(
            model_directory, "run", eval_strategy="steps", max_steps=1, max_completion_length=1, **options
        )
        return [[prompt.row["number"] for prompt in prompts] for prompts in (run.train_prompts, run.eval_prompts)]

    return load


@pytest.mark.parametrize("dataset_name", ["d.jsonl", "~/d.jsonl", f"{__name__}:get_rows_ignoring_split"])
def test_source_without_test_split_is_refused(load_splits, dataset_name):
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR):
        load_splits(dataset_name)


@pytest.mark.parametrize(
    "train_split, test_split, expected",
    [
        ("train[:80%]", "train[80%:]", [[0, 1, 2, 3, 4, 5, 6, 7], [8, 9]]),
        ("train[3:]", "train[:3]", [[3, 4, 5, 6, 7, 8, 9], [0, 1, 2]]),
        ("train[:2]", "train[-2:]", [[0, 1], [8, 9]]),
        ("train[:2]+train[8:]", "train[4:6]", [[0, 1, 8, 9], [4, 5]]),
    ],
)
def test_slices_apply_to_file(load_splits, train_split, test_split, expected):
    assert load_splits("~/d.jsonl", train_split, test_split) == expected


@pytest.mark.parametrize("train_split, test_split", [("train[:80%]", "train[70%:]"), ("train", "train[-2:]")])
def test_partially_overlapping_slices_are_refused(load_splits, train_split, test_split):
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR):
        load_splits("d.jsonl", train_split, test_split)


def test_sliced_function_that_ignores_split_is_refused(load_splits):
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR):
        load_splits(f"{__name__}:get_rows_ignoring_split", "train", "test[:3]")


def test_overlap_through_symbolic_link_is_refused(load_splits, tmp_path):
    (tmp_path / "link.jsonl").symlink_to("d.jsonl")
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR):
        load_splits("d.jsonl", "train[:8]", eval_dataset_name="link.jsonl")


def test_file_that_matches_both_splits_is_refused(load_splits, tmp_path):
    write_jsonl(tmp_path / "data/train.jsonl", ROWS[:5])
    write_jsonl(tmp_path / "data/train_test.jsonl", ROWS[5:])
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR):
        load_splits("data")


@pytest.mark.parametrize("options", [{"eval_dataset_name": "d.jsonl"}, {"test_split": "train"}])
def test_explicit_evaluation_on_training_rows_is_allowed(load_splits, options):
    assert load_splits("d.jsonl", **options) == [list(range(10))] * 2


def test_equal_row_in_separate_files_is_allowed(load_splits, tmp_path):
    write_jsonl(tmp_path / "e.jsonl", [ROWS[0], {"prompt": "w20", "number": 20}])
    assert load_splits("d.jsonl", eval_dataset_name="e.jsonl") == [list(range(10)), [0, 20]]


@pytest.mark.parametrize("train_split", ["train[:80", "train[a:b]", "train[5:5]", "train[:200%]"])
def test_invalid_or_empty_slice_is_refused(model_directory, train_split):
    with pytest.raises(rlkit.RunError, match=re.escape(train_split) + "|no rows"):
        run_training(model_directory, "run", dataset_name="d.jsonl", dataset_train_split=train_split)


def test_files_and_row_counts_are_printed(load_splits, tmp_path, capsys):
    write_jsonl(tmp_path / "data/train-a.jsonl", ROWS[:4])
    write_jsonl(tmp_path / "data/train-b.jsonl", ROWS[4:7])
    write_jsonl(tmp_path / "data/test.jsonl", ROWS[7:])
    load_splits("data")
    lines = capsys.readouterr().err.splitlines()
    assert any("train-a.jsonl" in line and "train-b.jsonl" in line and re.search(r"\b7\b", line) for line in lines)
    assert any("test.jsonl" in line and re.search(r"\b3\b", line) for line in lines)


def test_saved_dataset_dict_loads(load_splits):
    splits = {"train": datasets.Dataset.from_list(ROWS[:7]), "test": datasets.Dataset.from_list(ROWS[7:])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert load_splits("saved", "train[:3]") == [[0, 1, 2], [7, 8, 9]]


def test_saved_dataset_loads_with_slices(load_splits):
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    assert load_splits("saved", "train[:2]", "train[8:]") == [[0, 1], [8, 9]]


def test_saved_dataset_without_test_split_is_refused(load_splits):
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    with pytest.raises(rlkit.RunError, match=OVERLAP_ERROR + "|'test'"):
        load_splits("saved")


def test_hub_snapshot_loads(load_splits, tmp_path):
    (tmp_path / "snapshot/data").mkdir(parents=True)
    (tmp_path / "snapshot/README.md").write_text("A dataset.\n")
    shards = {"train-00000-of-00002": ROWS[:2], "train-00001-of-00002": ROWS[2:4], "test-00000-of-00001": ROWS[8:]}
    for name, rows in shards.items():
        datasets.Dataset.from_list(rows).to_parquet(f"snapshot/data/{name}.parquet")
    assert load_splits("snapshot") == [[0, 1, 2, 3], [8, 9]]
