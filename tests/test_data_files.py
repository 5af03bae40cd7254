"""Reading JSON, CSV and Parquet datasets."""

import csv
import io
import json

import datasets
import internals
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training import run_training

import rlkit

ROWS = [
    {"prompt": 'w1, "w2"; w3\nw4', "answer": "007"},
    {"prompt": "w5 naïve 日本語", "answer": "1,5"},
    {"prompt": "NA", "answer": "1e3"},
]


def format_csv(rows, delimiter=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILE_CONTENTS = {
    "standard.jsonl": JSONL,
    "bom_and_crlf.JSONL": "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n\r\n"),
    "uppercase_keys.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "array.json": json.dumps(ROWS, indent=2),
    "standard.csv": format_csv(ROWS),
    "spreadsheet_export.csv": "\ufeff" + format_csv(ROWS, ";").replace("\n", "\r\n") + ";\r\n;\r\n",
    "title_line.csv": "Problems, week 3\n\n" + format_csv(ROWS).replace("prompt,answer", "Prompt, Answer "),
    "space_after_delimiter.csv": 'prompt, answer\n"w1, ""w2""; w3\nw4", 007\nw5 naïve 日本語, "1,5"\nNA, 1e3\n',
    "delimiter_directive.csv": "sep=;\n" + format_csv(ROWS, ";"),
    "standard.tsv": format_csv(ROWS, "\t"),
}


def score_answer(answer):
    return [0.0] * len(answer)


@pytest.fixture
def load_rows(model_directory, tmp_path):
    """Return a function that maps a dataset path to the rows that `train` uses."""

    def load_with_train(path):
        options = {"dataset_name": str(path), "max_steps": 0}
        run = run_training(model_directory, tmp_path / "run", {"reward_funcs": score_answer}, **options)
        return [prompt.row for prompt in run.train_prompts]

    return load_with_train


@pytest.mark.parametrize("filename", FILE_CONTENTS)
def test_each_file_format_gives_the_same_rows(load_rows, tmp_path, filename):
    (tmp_path / filename).write_bytes(FILE_CONTENTS[filename].encode())
    assert load_rows(tmp_path / filename) == ROWS


def test_directory_loads_only_the_files_of_the_split(load_rows, tmp_path):
    directory = tmp_path / "dataset"
    directory.mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(directory / "train-00000.parquet")
    (directory / "test.jsonl").write_text("invalid JSON")
    assert load_rows(directory) == ROWS


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(str.strip)


@given(st.lists(st.fixed_dictionaries({"prompt": cells, "answer": cells}), min_size=1), st.sampled_from(",;\t"))
@pytest.mark.slow
def test_csv_cells_round_trip(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(format_csv(rows, delimiter).encode())
    assert internals.read_rows(path) == rows


@pytest.mark.parametrize(
    "filename, content, message",
    [
        ("extra_cell.csv", b"prompt,answer\nw1,2\nw1, w2,3\n", "line 3: expected 2 values"),
        ("unclosed_quote.csv", b'prompt,answer\n"w1,2\nw2,3\n', "line 2: .* Check the quotes"),
        ("repeated_column.csv", b"prompt,Prompt\nw1,w2\n", "names a column twice"),
        ("no_prompt.csv", b"question,answer\nw1,2\n", "no column 'prompt'"),
        ("cp1252.csv", "prompt,answer\nné,2\n".encode("cp1252"), "UTF-8"),
        ("syntax_error.jsonl", b'{"prompt": "a", "answer": 1}\n{"prompt": oops}\n', "line 2"),
        (
            "no_answer.jsonl",
            b'{"prompt": "a", "answer": 1}\n{"prompt": "b"}\n',
            "Row 2 .* no column 'answer', which reward score_answer",
        ),
        ("numeric_prompt.jsonl", b'{"prompt": 5, "answer": 1}\n', "Row 1 .* a prompt is text or messages"),
        ("blank.jsonl", b"\n", "no rows"),
        ("workbook.xlsx", b"", "is not one of"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_invalid_file_error_names_the_cause(load_rows, tmp_path, filename, content, message):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(rlkit.RunError, match=message):
        load_rows(tmp_path / filename)
