"""Training in a Jupyter kernel."""

import os
import re

import pytest
from processes import REPOSITORY_ROOT
from training import read_jsonl

pytestmark = pytest.mark.slow

TRAINING_CELL = """
import asyncio, os, signal
import tasks

async def score_or_interrupt(completion_ids, trainer_state):
    if trainer_state.global_step == interrupt_step:
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(60)
    await asyncio.sleep(0.01)
    return tasks.score_even_tokens(completion_ids)

config = Config(max_steps=3, max_completion_length=6, learning_rate=1e-3, save_strategy="no")
run = train(config, reward_funcs=[score_or_interrupt], train_dataset=tasks.create_rows(), model=model)
assert run.model is model
assert [metrics["step"] for metrics in run.history] == [1, 2, 3]
"""


@pytest.fixture
def nbformat():
    return pytest.importorskip("nbformat")


@pytest.fixture
def execute_notebook(tmp_path, monkeypatch):
    """Return a function that executes a notebook in `tmp_path` and returns its cells."""
    nbclient = pytest.importorskip("nbclient")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "tests")]))
    return lambda notebook, **options: nbclient.execute(notebook, cwd=tmp_path, timeout=1200, **options).cells


def test_pasted_source_trains_again_after_an_interrupt(model_directory, tmp_path, nbformat, execute_notebook):
    sources = [
        (REPOSITORY_ROOT / "rlkit.py").read_text(),
        f"import tiny_models\nmodel = tiny_models.load_model({model_directory!r})",
        f"interrupt_step = None\n{TRAINING_CELL}",
        f"interrupt_step = 1\n{TRAINING_CELL}",
        f"interrupt_step = None\n{TRAINING_CELL}",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    cells = execute_notebook(notebook, allow_errors=True)
    errors = [[output for output in cell.outputs if output.output_type == "error"] for cell in cells]
    error_names = [[error.ename for error in cell_errors] for cell_errors in errors]
    assert error_names == [[], [], [], ["KeyboardInterrupt"], []], errors
    assert "rlkit" not in str(cells[0].outputs)
    assert "application/vnd.jupyter.widget-view+json" in str(cells[2].outputs)
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 2
    assert len(list(tmp_path.glob("runs/*/checkpoint-1"))) == 1


def test_quick_start_notebook_learns_and_plots(tmp_path, nbformat, execute_notebook):
    cells = execute_notebook(nbformat.read(REPOSITORY_ROOT / "experiments/quickstart.ipynb", 4))
    (path,) = tmp_path.glob("runs/*/eval.jsonl")
    evaluations = read_jsonl(path)
    assert evaluations[0]["eval_reward"] < 0.4
    assert evaluations[-1]["eval_reward"] >= 0.8
    assert "image/png" in cells[-3].outputs[-1].data
    final_samples = "".join(output.text for output in cells[-1].outputs)
    assert len(re.findall(r"What is .*<\|im_end\|>", final_samples)) >= 3
