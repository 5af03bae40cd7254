"""Subprocesses, live servers and mock HTTP servers."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]


def format_flags(options):
    arguments = []
    for key, value in options.items():
        values = value if isinstance(value, list) else [value if isinstance(value, str) else json.dumps(value)]
        arguments += [f"--{key}", *values]
    return arguments


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout} s"
        time.sleep(0.02)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PythonProcess(subprocess.Popen):
    """A Python subprocess that logs to a file. Leaving the context kills it and its descendants."""

    def __init__(self, arguments, log_path, env=None, prefix=()):
        search_path = [str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
        defaults = {
            "PYTHONPATH": os.pathsep.join(search_path),
            "PYTHONUNBUFFERED": "1",
            "OMP_WAIT_POLICY": "PASSIVE",  # spinning OpenMP threads are very slow when processes outnumber cores
        }
        environment = os.environ | defaults | (env or {})
        command = [*prefix, sys.executable, *map(str, arguments)]
        self.log_path = Path(log_path)
        with open(log_path, "w") as file:
            super().__init__(
                command, stdout=file, stderr=file, stdin=subprocess.DEVNULL, env=environment, cwd=REPOSITORY_ROOT
            )

    @property
    def output(self):
        return self.log_path.read_text()

    def wait_for_exit(self, expected_status=0, timeout=600):
        assert self.wait(timeout) == expected_status, self.output
        return self.output

    def get_process_tree(self):
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]

    def __exit__(self, *_):
        if self.poll() is None:
            for process in self.get_process_tree():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()


@contextmanager
def start_server(model_directory, directory, script="server.py", env=None, prefix=(), **options):
    """Start server.py. The process's `url` attribute is the URL that it printed."""
    log_path = Path(directory) / f"server-{time.monotonic_ns()}.log"
    arguments = [script, *format_flags({"model": model_directory, "port": 0} | options)]
    with PythonProcess(arguments, log_path, {"TMPDIR": str(directory)} | (env or {}), prefix) as server:
        wait_until(lambda: " at http" in server.output or server.poll() is not None)
        assert server.poll() is None, server.output
        server.url = server.output.split(" at ")[1].split()[0]
        yield server


@contextmanager
def start_mock_server(handler_class):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def launch_with_accelerate(layout, process_count, options, directory, script="rlkit.py", launcher_flags=(), **kwargs):
    """Run `accelerate launch` with configs/accelerate/`layout`.yaml."""
    arguments = ["-m", "accelerate.commands.launch", "--config_file", f"configs/accelerate/{layout}.yaml"]
    arguments += ["--num_processes", process_count, "--main_process_port", find_free_port(), *launcher_flags]
    arguments += [script, *format_flags(options)]
    return PythonProcess(arguments, Path(directory) / f"launch-{time.monotonic_ns()}.log", **kwargs)
