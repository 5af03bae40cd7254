"""Servers with several replicas, and servers that fail permanently or restart."""

import itertools
from contextlib import ExitStack

import psutil
import pytest
from processes import find_free_port, wait_until
from servers import (
    assert_delta_syncs_are_exact,
    assert_remote_run_equals_local,
    inject_fault,
    start_fault_injection_server,
)
from training import call_before_step, get_server_options, read_jsonl, run_training

import rlkit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def replicated_server(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with start_fault_injection_server(model_directory, directory, data_parallel_size=2, stall_timeout=5) as server:
        yield server


@pytest.mark.xdist_group("replicated_server")
def test_merged_lora_weights_are_exact_on_all_replicas(replicated_server, model_directory, tmp_path):
    options = {"bf16": False, "use_peft": True, "lora_target_modules": ["q_proj"]}
    assert_delta_syncs_are_exact(replicated_server, model_directory, tmp_path, replica_count=2, **options)


@pytest.mark.xdist_group("replicated_server")
def test_restart_regenerates_prefetched_samples_and_all_replicas_are_checked(
    replicated_server, model_directory, tmp_path
):
    step_counter = itertools.count()

    def compute_advantages_with_faults(rewards, config):
        step = next(step_counter)
        if step == 1:
            inject_fault(replicated_server, "stall", 600)
        elif step == 4:
            inject_fault(replicated_server, "offset")
        return rlkit.group_advantages(rewards, config)

    options = get_server_options(replicated_server.url) | {"max_staleness": 2, "max_steps": 6, "learning_rate": 3e-3}
    try:
        with pytest.raises(rlkit.RunError, match="disagree at step 6: the log-probs of engine 1"):
            run_training(model_directory, tmp_path, {"advantage": compute_advantages_with_faults}, **options)
    finally:
        replicated_server.fault_path.unlink(missing_ok=True)
    assert [metrics["staleness"] for metrics in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 1, 0, 1, 2]


def test_repeated_engine_stalls_end_the_run(model_directory, tmp_path):
    with start_fault_injection_server(model_directory, tmp_path, stall_timeout=1) as server:
        inject_fault(server, "stall-always", 600)
        with pytest.raises(rlkit.RunError, match="no progress"):
            run_training(model_directory, tmp_path / "run", **get_server_options(server.url))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_run_survives_a_server_restart_and_times_out_without_one(model_directory, tmp_path):
    port = find_free_port()
    servers = []
    with ExitStack() as stack:

        def start_server():
            servers.append(stack.enter_context(start_fault_injection_server(model_directory, tmp_path, port=port)))

        def kill_server():
            processes = servers[-1].get_process_tree()
            servers[-1].kill()
            servers[-1].wait()
            wait_until(lambda: all(has_exited(process) for process in processes), timeout=20)

        def restart_server():
            kill_server()
            start_server()

        start_server()
        url = servers[0].url
        assert_remote_run_equals_local(model_directory, tmp_path, url, call_before_step(2, restart_server), max_steps=4)
        options = get_server_options(url) | {"vllm_server_timeout": 2}
        with pytest.raises(rlkit.RunError, match="after 2 s .* while generating: connection refused"):
            run_training(model_directory, tmp_path / "timeout", call_before_step(1, kill_server), **options)
