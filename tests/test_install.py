"""The package, installed from a wheel and from git, and used outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from processes import REPOSITORY_ROOT, find_free_port
from tasks import create_rows
from training import read_jsonl

pytestmark = pytest.mark.slow
REWARD_SOURCE = "def score_brevity(completions, **_):\n    return [-len(text) for text in completions]\n"
CONFIG_TEMPLATE = """model_name_or_path: {model_directory}
dataset_name: data.jsonl
reward_funcs: rewards.py:score_brevity
max_completion_length: 8
"""


@pytest.fixture(autouse=True)
def create_project(model_directory, tmp_path, monkeypatch):
    """Change to a directory with a user's files and an empty virtual environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    (tmp_path / "rewards.py").write_text(REWARD_SOURCE)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, create_rows())))
    (tmp_path / "config.yaml").write_text(CONFIG_TEMPLATE.format(model_directory=model_directory))
    run_command(sys.executable, "-m", "venv", "env")


def run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


def install_package(requirement, directory):
    """Use this environment's dependencies, which would take minutes to download again."""
    run_command("env/bin/pip", "install", "--no-deps", requirement)
    (site_packages,) = directory.glob("env/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def count_steps_per_run(directory):
    return [len(read_jsonl(path)) for path in directory.glob("runs/*/metrics.jsonl")]


def test_wheel_commands_serve_and_train(model_directory, tmp_path):
    run_command("env/bin/pip", "wheel", "--no-deps", REPOSITORY_ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "/" not in name} == {"rlkit.py", "rlkit_server.py"}
    install_package(wheel, tmp_path)
    port = find_free_port()
    with subprocess.Popen(["env/bin/rlkit-server", "--model", model_directory, "--port", str(port)]) as server:
        try:
            run_command("env/bin/rlkit", "--config", "config.yaml", "--vllm_mode", "server", "--vllm_server_port", port)
        finally:
            server.terminate()
    assert count_steps_per_run(tmp_path) == [2]


def test_git_install_trains_with_accelerate(tmp_path):
    install_package(f"git+file://{REPOSITORY_ROOT}", tmp_path)
    assert os.access("env/bin/rlkit", os.X_OK)
    assert os.access("env/bin/rlkit-server", os.X_OK)
    assert {path.name for path in tmp_path.glob("env/lib/*/site-packages/*.py")} == {"rlkit.py", "rlkit_server.py"}
    run_command("env/bin/python", "-m", "accelerate.commands.launch", "-m", "rlkit", "--config", "config.yaml")
    assert count_steps_per_run(tmp_path) == [2]
