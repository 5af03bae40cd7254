"""Start and control fault_injection_server.py, and compare training through a server with local training."""

import os
from contextlib import contextmanager

import requests
import torch
from processes import start_server, wait_until
from training import assert_same_weights, get_server_options, load_saved_weights, run_training

import rlkit

AUTHORIZATION_HEADER = {"Authorization": f"Bearer {os.environ['RLKIT_API_KEY']}"}


@contextmanager
def start_fault_injection_server(model_directory, directory, **options):
    env = {"CONTROL_DIRECTORY": str(directory), "OMP_NUM_THREADS": "1"}
    with start_server(model_directory, directory, "tests/fault_injection_server.py", env, **options) as server:
        server.control_directory = directory
        server.fault_path = directory / "fault"
        yield server


def inject_fault(server, kind, seconds=0):
    staging_path = server.fault_path.with_suffix(".partial")
    staging_path.write_text(f"{kind} {seconds}")
    staging_path.rename(server.fault_path)


def get_health_status(server):
    return requests.get(f"{server.url}/health", timeout=60).status_code


def wait_until_healthy(server):
    wait_until(lambda: get_health_status(server) == 200)


def post_json(server, route, **body):
    return requests.post(server.url + route, json=body, headers=AUTHORIZATION_HEADER, timeout=60)


def load_engine_weights(server):
    """Return the weights of each running engine process, as of its last sync."""
    paths = [server.control_directory / f"weights-{process.pid}.pt" for process in server.get_process_tree()]
    return [torch.load(path) for path in paths if path.exists()]


def create_client(url, timeout=60):
    return rlkit.HttpGenerator(url, timeout, lambda: None)


def assert_remote_run_equals_local(model_directory, directory, url, arguments=None, **options):
    """Train through `url` with `arguments`, and locally without. Return the remote run if the weights are identical."""
    remote_run = run_training(model_directory, directory / "remote", arguments, **get_server_options(url), **options)
    local_run = run_training(model_directory, directory / "local", **options, use_vllm=False)
    assert_same_weights(remote_run.output_dir, local_run.output_dir)
    return remote_run


def assert_delta_syncs_are_exact(server, model_directory, output_directory, replica_count, **options):
    """After one full sync and 50 small delta syncs, each replica has exactly the trainer's weights."""
    options |= {"max_steps": 51, "learning_rate": 1e-6, "max_completion_length": 4}
    options |= {"eval_strategy": "steps", "eval_steps": 99}  # the final evaluation syncs the final weights
    run = run_training(model_directory, output_directory, **get_server_options(server.url), **options)
    full_bytes, *delta_bytes = [metrics["sync_bytes"] for metrics in run.history]
    assert len(delta_bytes) == 50
    assert max(delta_bytes) < 0.15 * full_bytes

    model = run.model.merge_and_unload() if run.config.use_peft else run.model
    dtype = torch.bfloat16 if run.config.bf16 else torch.float32
    expected = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
    replica_weights = load_engine_weights(server)
    assert len(replica_weights) == replica_count
    for weights in replica_weights:
        assert weights.keys() == expected.keys()
        assert [name for name in expected if not weights[name].equal(expected[name])] == []
    initial = {name: tensor.to(dtype) for name, tensor in load_saved_weights(model_directory).items()}
    assert any(not expected[name].equal(initial[name]) for name in initial)
