"""The HTTP API and the trainer's client, against one shared server.py process."""

import base64
import json
import os
import secrets
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import requests
import torch
import xxhash
from processes import PythonProcess, format_flags, wait_until
from servers import (
    AUTHORIZATION_HEADER,
    assert_remote_run_equals_local,
    create_client,
    get_health_status,
    inject_fault,
    post_json,
    start_fault_injection_server,
    wait_until_healthy,
)
from training import (
    LOGPROB_DIFFERENCE,
    assert_generator_tracks_trainer,
    call_before_step,
    get_options,
    get_server_options,
    load_saved_weights,
    read_directory,
    read_jsonl,
    run_training,
)

import rlkit

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def shared_server(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with start_fault_injection_server(model_directory, directory, max_model_len=512, stall_timeout=3) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.fault_path.unlink(missing_ok=True)
    wait_until_healthy(shared_server)
    return shared_server


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("algorithm", ["grpo", "online_dpo"])
def test_remote_training_equals_local_training(server, model_directory, tmp_path, algorithm, use_peft):
    options = {"algorithm": algorithm, "use_peft": use_peft, "max_steps": 6, "learning_rate": 3e-3}
    run = assert_remote_run_equals_local(model_directory, tmp_path, server.url, **options)
    assert_generator_tracks_trainer(run, model_directory)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in read_jsonl(tmp_path / "local/metrics.jsonl")) < 1e-4


def test_prefetched_samples_are_not_reused_by_the_next_run(server, model_directory, tmp_path):
    options = {"max_staleness": 2, "max_steps": 6, "learning_rate": 3e-3}
    for name in ("first", "second"):
        run = assert_remote_run_equals_local(model_directory, tmp_path / name, server.url, **options)
        assert run.history[-1]["staleness"] == 2


@pytest.mark.parametrize("suffix", ["", "/"])
def test_trl_requests_work_with_and_without_trailing_slash(server, suffix):
    body = {
        "prompts": ["w1 w2", "w3"],
        "n": 3,
        "repetition_penalty": 1.0,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": -1,
        "min_p": 0.0,
        "max_tokens": 5,
        "guided_decoding_regex": None,
    }
    assert requests.get(f"{server.url}/health{suffix}", timeout=60).ok
    unauthorized_response = requests.post(f"{server.url}/generate{suffix}", json=body, timeout=60)
    assert unauthorized_response.status_code == 401
    assert "Authorization: Bearer" in unauthorized_response.text
    completions = post_json(server, f"/generate{suffix}", **body).json()["completion_ids"]
    assert len(completions) == 6
    assert all(1 <= len(ids) <= 5 for ids in completions)
    assert post_json(server, f"/reset_prefix_cache{suffix}").ok


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_routes_require_the_api_key(server, headers):
    for method, route in [("GET", "/info"), ("PUT", "/uploads/" + "0" * 32), ("POST", "/weights"), ("GET", "/docs")]:
        assert requests.request(method, server.url + route, headers=headers, timeout=60).status_code == 401


def test_server_listens_only_on_loopback_by_default(server):
    connections = [connection for process in server.get_process_tree() for connection in process.net_connections()]
    addresses = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}


def test_api_key_is_not_saved_or_logged(server, model_directory, tmp_path):
    run_training(model_directory, tmp_path, **get_server_options(server.url), save_strategy="steps")
    api_key = os.environ["RLKIT_API_KEY"]
    assert api_key.encode() not in b"".join(read_directory(tmp_path).values())
    assert api_key not in server.output


@pytest.mark.parametrize(
    "body, message",
    [
        ({"prompts": []}, "prompts"),
        ({"prompts": ["w1"], "n": 10**6}, "at most 65536 samples"),
        ({"prompts": ["w1"], "max_tokens": 512}, "--max_model_len is 512"),
        ({"prompts": ["w1 " * 10**6]}, "--max_model_len is 512"),
        ({"prompts": [{"ids": [999]}]}, "outside the vocabulary"),
        ({"prompts": ["w1"], "temprature": 2}, "Unknown field 'temprature'"),
        ({"prompts": ["w1"], "images": ["image.png"]}, "Unknown field 'images'"),
        ({"prompts": [{"ids": [9], "images": [base64.b64encode(b"x").decode()]}]}, "accepts only text"),
        ({"prompts": ["w1"], "guided_decoding_regex": "a+"}, "requires vLLM"),
    ],
)
def test_invalid_request_gets_status_400(server, body, message):
    response = post_json(server, "/generate", **body)
    assert response.status_code == 400
    assert message in response.json()["error"]
    assert "completion_ids" in post_json(server, "/generate", prompts=["w1"]).json()


def test_oversized_body_is_rejected_before_it_is_read(server):
    lines = [
        "POST /generate HTTP/1.1",
        "Host: localhost",
        f"Authorization: {AUTHORIZATION_HEADER['Authorization']}",
        f"Content-Length: {2**30}",
    ]
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as connection:
        connection.sendall(("\r\n".join(lines) + "\r\n\r\n").encode())
        assert b" 413 " in connection.recv(100)


def test_invalid_upload_leaves_the_weights_unchanged(server, model_directory):
    weights = load_saved_weights(model_directory)
    create_client(server.url).load("valid", weights.items())
    seeded_prompts = [{"ids": [9], "seed": 1}]
    expected_response = post_json(server, "/generate", prompts=seeded_prompts).json()

    frames = [encode_frame(name, 2 * tensor) for name, tensor in weights.items()]
    for invalid_frames, message in [
        (frames[:-1], "lacks"),
        ([*frames, encode_frame("unexpected_tensor", torch.ones(2))], "unexpected_tensor"),
        ([frames[0][:-9]], "ends inside"),
    ]:
        upload = upload_bytes(server, b"".join(invalid_frames))
        assert message in post_json(server, "/weights", **upload, version="invalid").json()["error"]
    upload = upload_bytes(server, b"".join(frames)) | {"digest": "0"}
    assert post_json(server, "/weights", **upload, version="invalid").status_code == 409

    assert post_json(server, "/generate", prompts=seeded_prompts).json() == expected_response
    assert post_json(server, "/generate", prompts=["w1"], version="invalid").status_code == 409


def encode_frame(name, tensor):
    """Encode a complete tensor in the upload format of docs/server.md."""
    header = {"name": name, "dtype": str(tensor.dtype), "shape": list(tensor.shape), "count": tensor.numel()}
    return json.dumps(header).encode() + b"\n" + tensor.numpy().tobytes()


def upload_bytes(server, data):
    name = secrets.token_hex(16)
    url = f"{server.url}/uploads/{name}?offset=0"
    requests.put(url, data=data, headers=AUTHORIZATION_HEADER, timeout=60).raise_for_status()
    return {"upload": name, "digest": xxhash.xxh3_64_hexdigest(data)}


def test_repeatedly_corrupted_uploads_end_the_run(server, model_directory, tmp_path, monkeypatch):
    original_send = requests.Session.send

    def send_corrupted(session, request, **options):
        if request.method == "PUT":
            request.body = bytes(len(request.body))
        return original_send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", send_corrupted)
    with pytest.raises(rlkit.RunError, match="Three uploads of the weights failed.*incomplete or corrupt"):
        run_training(model_directory, tmp_path, **get_server_options(server.url))


@pytest.mark.parametrize(
    "architecture, options, message",
    [
        ("qwen3", {"max_completion_length": 512}, "--max_model_len 512, but max_completion_length 512"),
        ("llama", {}, "model_type is qwen3 on the server and llama in the trainer"),
        ("qwen3", {"bf16": True}, "float32 on the server and torch.bfloat16 in the trainer"),
    ],
)
def test_incompatible_server_is_rejected_at_startup(server, get_tiny_model, tmp_path, architecture, options, message):
    with pytest.raises(rlkit.RunError, match=message):
        run_training(get_tiny_model(architecture), tmp_path / "run", **get_server_options(server.url), **options)
    assert not (tmp_path / "run").exists()


def test_engine_error_message_reaches_the_trainer(server, model_directory, tmp_path):
    arguments = call_before_step(1, lambda: inject_fault(server, "raise"))
    with pytest.raises(rlkit.RunError, match="while generating: .*injected engine error"):
        run_training(model_directory, tmp_path, arguments, **get_server_options(server.url))
    assert (tmp_path / "checkpoint-1").exists()


def test_nan_logprobs_fail_the_logprob_check(server, model_directory, tmp_path):
    arguments = call_before_step(1, lambda: inject_fault(server, "nan"))
    with pytest.raises(rlkit.RunError, match="disagree at step 2"):
        run_training(model_directory, tmp_path, arguments, **get_server_options(server.url))


def test_generation_with_progress_outlasts_all_timeouts(server, model_directory, tmp_path):
    arguments = call_before_step(1, lambda: inject_fault(server, "delay", 5))
    options = {"vllm_server_timeout": 3, "stall_timeout": 3}
    run = assert_remote_run_equals_local(model_directory, tmp_path, server.url, arguments, **options)
    assert run.history[1]["time/generation"] > 5


def test_stalled_engine_is_replaced(server, model_directory, tmp_path):
    statuses = []
    is_finished = threading.Event()

    def poll_health():
        while not is_finished.wait(0.1):
            statuses.append(get_health_status(server))

    def stall_engine():
        statuses.append(get_health_status(server))
        inject_fault(server, "stall", 600)
        threading.Thread(target=poll_health, daemon=True).start()

    try:
        arguments = call_before_step(2, stall_engine)
        assert_remote_run_equals_local(model_directory, tmp_path, server.url, arguments, max_steps=4)
    finally:
        is_finished.set()
    assert statuses[0] == 200
    assert 503 in statuses
    assert "in sample_with_fault" in server.output
    assert "no progress for 3 s" in server.output


def test_run_continues_after_server_is_suspended_briefly(server, model_directory, tmp_path):
    def suspend_server():
        server.send_signal(signal.SIGSTOP)
        threading.Timer(2, server.send_signal, [signal.SIGCONT]).start()

    assert_remote_run_equals_local(model_directory, tmp_path, server.url, call_before_step(1, suspend_server))


def test_suspended_server_times_out(server, model_directory, tmp_path):
    arguments = call_before_step(1, lambda: server.send_signal(signal.SIGSTOP))
    try:
        with pytest.raises(
            rlkit.RunError, match=f"Timed out waiting for {server.url} after 2 s .* while generating: no response"
        ):
            run_training(model_directory, tmp_path, arguments, **get_server_options(server.url), vllm_server_timeout=2)
    finally:
        server.send_signal(signal.SIGCONT)


@contextmanager
def start_disconnecting_proxy(server_port, bytes_per_disconnect, max_disconnects):
    """A TCP proxy that closes the connection after every `bytes_per_disconnect` bytes sent to the server."""
    listener = socket.create_server(("127.0.0.1", 0))
    proxy = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", byte_count=0, disconnect_count=0)

    def relay_bytes(source, destination, is_upstream):
        with suppress(OSError):
            while data := source.recv(2**14):
                if is_upstream and proxy.disconnect_count < max_disconnects:
                    proxy.byte_count += len(data)
                    if proxy.byte_count > bytes_per_disconnect * (proxy.disconnect_count + 1):
                        proxy.disconnect_count += 1
                        break
                destination.sendall(data)
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                upstream = socket.create_connection(("127.0.0.1", server_port))
                threading.Thread(target=relay_bytes, args=(client, upstream, True), daemon=True).start()
                threading.Thread(target=relay_bytes, args=(upstream, client, False), daemon=True).start()

    with listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield proxy


def test_uploads_are_retried_after_disconnects(server, model_directory, tmp_path):
    with start_disconnecting_proxy(urlsplit(server.url).port, 200_000, max_disconnects=3) as proxy:
        assert_remote_run_equals_local(model_directory, tmp_path, proxy.url, max_steps=4)
    assert proxy.disconnect_count == 3


def test_trainers_share_a_server_and_a_killed_one_frees_it(server, model_directory, tmp_path):
    options = get_options(
        model_directory, tmp_path / "other", **get_server_options(server.url), seed=1, max_steps=10**5
    )
    with PythonProcess(["rlkit.py", *format_flags(options)], tmp_path / "other.log") as other_trainer:
        wait_until((tmp_path / "other/metrics.jsonl").exists)
        assert_remote_run_equals_local(model_directory, tmp_path / "concurrent", server.url, max_steps=12)
        assert other_trainer.poll() is None, other_trainer.output
        assert "Sending all of them" in other_trainer.output
        inject_fault(server, "delay", 600)
        wait_until(lambda: not server.fault_path.exists())
    assert_remote_run_equals_local(model_directory, tmp_path / "subsequent", server.url, vllm_server_timeout=20)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in read_jsonl(tmp_path / "other/metrics.jsonl")) < 1e-4
