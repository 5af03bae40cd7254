"""A reverse proxy, IPv6, and network namespaces that simulate nodes."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from processes import (
    REPOSITORY_ROOT,
    find_free_port,
    format_flags,
    launch_with_accelerate,
    start_server,
    wait_until,
)
from servers import assert_remote_run_equals_local, inject_fault, start_fault_injection_server, wait_until_healthy
from training import call_before_step, get_options, get_server_options, read_jsonl, run_training

import rlkit

pytestmark = pytest.mark.slow
NGINX_CONFIG = """daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
  access_log access.log; client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location /team/rlkit/ {{ proxy_pass {url}/; proxy_read_timeout 4s; }}
  }}
}}"""
MOCK_SRUN = """#!/bin/bash
# Run each task in the network namespace of its node.
while [[ $1 == --* ]]; do
  case $1 in --nodelist) role=server;; --exclude) role=trainer;; esac
  if [ "$1" = --kill-on-bad-exit ]; then shift; else shift 2; fi
done
[ "$role" = server ] && exec ip netns exec "$NAMESPACE_PREFIX-3" "$@"
SLURM_PROCID=1 ip netns exec "$NAMESPACE_PREFIX-2" "$@" &
SLURM_PROCID=0 ip netns exec "$NAMESPACE_PREFIX-1" "$@" && wait $!
"""
MOCK_SCONTROL = "#!/bin/sh\nprintf '10.77.0.%s\\n' 3 1 2\n"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def large_model_directory(get_tiny_model):
    """The weights exceed nginx's default client_max_body_size of 1 MiB."""
    return get_tiny_model("qwen3", intermediate_size=2048)


@pytest.fixture(scope="module")
def server(large_model_directory, tmp_path_factory):
    host = "::1" if has_ipv6() else "127.0.0.1"
    with start_fault_injection_server(large_model_directory, tmp_path_factory.mktemp("server"), host=host) as server:
        wait_until_healthy(server)
        yield server


@pytest.mark.xdist_group("network_server")
@pytest.mark.skipif(not shutil.which("nginx"), reason="requires nginx")
def test_training_through_nginx_with_tls_prefix_and_limits(server, large_model_directory, tmp_path, monkeypatch):
    """One generation takes twice the proxy_read_timeout."""
    port = find_free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    (tmp_path / "nginx.conf").write_text(NGINX_CONFIG.format(port=port, url=server.url))
    url = f"https://127.0.0.1:{port}/team/rlkit/"
    with ExitStack() as stack:
        nginx = stack.enter_context(subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]))
        stack.callback(nginx.terminate)
        with pytest.raises(rlkit.RunError, match="TLS failed"):
            run_training(large_model_directory, tmp_path / "untrusted", **get_server_options(url))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert.pem"))
        arguments = call_before_step(1, lambda: inject_fault(server, "delay", 8))
        run = assert_remote_run_equals_local(large_model_directory, tmp_path, url, arguments, max_steps=3)
    statuses = {line.split('" ')[1][:3] for line in (tmp_path / "access.log").read_text().splitlines()}
    assert run.history[1]["time/generation"] > 8
    assert "413" in statuses
    assert "504" not in statuses
    assert "timed out" not in (tmp_path / "error.log").read_text()


@pytest.mark.xdist_group("network_server")
@pytest.mark.skipif(not has_ipv6(), reason="requires IPv6")
def test_training_over_ipv6_equals_local_training(server, large_model_directory, tmp_path):
    assert server.url.startswith("http://[::1]:")
    assert_remote_run_equals_local(large_model_directory, tmp_path, server.url)


@pytest.fixture
def node_namespaces():
    """The names of three network namespaces on one bridge, with addresses 10.77.0.1 to 10.77.0.3."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("requires root and iproute2")
    bridge, *nodes = [f"rlkit-{os.getpid()}-{index}" for index in range(4)]
    with ExitStack() as stack:
        for name in (bridge, *nodes):
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("requires network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"{bridge} link add br0 type bridge", f"{bridge} link set br0 up"]
        for index, node in enumerate(nodes, 1):
            commands += [
                f"{bridge} link add port{index} type veth peer name eth0 netns {node}",
                f"{bridge} link set port{index} master br0 up",
                f"{node} link set lo up",
                f"{node} addr add 10.77.0.{index}/24 dev eth0",
                f"{node} link set eth0 up",
            ]
        for command in commands:
            subprocess.run(["ip", "-n", *command.split()], check=True)
        yield nodes


def test_two_trainer_nodes_wait_for_a_server_node(model_directory, tmp_path, node_namespaces):
    """RLKIT_API_KEY is unset, so the nodes use the API key file in their shared home directory."""
    env = {"RLKIT_API_KEY": "", "HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "eth0"}
    prefixes = [["ip", "netns", "exec", name] for name in node_namespaces]
    options = get_options(
        model_directory, tmp_path / "run", vllm_mode="server", vllm_server_host="10.77.0.3", max_steps=4
    )
    script = "tests/fault_injection_trainer.py"
    with ExitStack() as stack:
        trainers = []
        for rank in (0, 1):
            flags = format_flags(
                {"num_machines": 2, "machine_rank": rank, "main_process_ip": "10.77.0.1", "main_process_port": 29500}
            )
            trainer = launch_with_accelerate(
                "zero3", 2, options, tmp_path, script, flags, env=env, prefix=prefixes[rank]
            )
            trainers.append(stack.enter_context(trainer))
        wait_until(lambda: "Waiting up to" in trainers[0].output or trainers[0].poll() is not None)
        server = start_server(model_directory, tmp_path, env=env, prefix=prefixes[2], host="0.0.0.0", port=8000)
        stack.enter_context(server)
        for rank, trainer in enumerate(trainers):
            assert f"process {rank} world 2 sharded True" in trainer.wait_for_exit()
    run_training(model_directory, tmp_path / "local", max_steps=4)
    assert read_jsonl(tmp_path / "run/completions.jsonl") == read_jsonl(tmp_path / "local/completions.jsonl")


def test_slurm_script_trains_with_mock_slurm_commands(model_directory, tmp_path, node_namespaces):
    for name, script in {"srun": MOCK_SRUN, "scontrol": MOCK_SCONTROL}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    env = os.environ | {
        "SLURM_GPUS_ON_NODE": "1",
        "SLURM_JOB_NODELIST": "all",
        "SLURM_JOB_ID": "7",
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_WAIT_POLICY": "PASSIVE",
        "NAMESPACE_PREFIX": node_namespaces[0].rpartition("-")[0],
        "PYTHONPATH": str(REPOSITORY_ROOT / "tests"),
        "PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    flags = format_flags(get_options(model_directory, tmp_path / "run"))
    command = ["bash", "configs/slurm.sh", model_directory, *flags]
    subprocess.run(command, cwd=REPOSITORY_ROOT, env=env, timeout=600, check=True)
    assert [metrics["sync_bytes"] > 0 for metrics in read_jsonl(tmp_path / "run/metrics.jsonl")] == [True, True]
