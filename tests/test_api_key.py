"""The API key file, and the addresses that the client sends its key to."""

import http.server
import socket

import pytest
import requests
from processes import start_mock_server
from training import get_server_options, run_training

import rlkit


@pytest.fixture
def api_key_path(tmp_path, monkeypatch):
    monkeypatch.delenv("RLKIT_API_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config/rlkit/api_key"


def test_api_key_file_is_created_once_with_mode_600(api_key_path):
    api_key = rlkit.get_api_key()
    assert len(api_key) > 30
    assert rlkit.get_api_key() == api_key
    assert api_key_path.stat().st_mode & 0o777 == 0o600


def test_api_key_file_readable_by_other_users_is_rejected(api_key_path):
    rlkit.get_api_key()
    api_key_path.chmod(0o644)
    with pytest.raises(rlkit.RunError, match="accessible to other users"):
        rlkit.get_api_key()


@pytest.fixture
def mock_public_dns(monkeypatch):
    """Resolve every name to a public address. Any attempt to send a request or to connect fails the test."""
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", ("100.200.1.1", 0))])
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the client opened a connection"))
    monkeypatch.setattr(requests.Session, "send", lambda *_, **__: pytest.fail("the client sent a request"))


def test_api_key_file_is_not_sent_to_public_addresses(api_key_path, mock_public_dns, model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="not a private address. Set RLKIT_API_KEY"):
        run_training(model_directory, tmp_path / "run", **get_server_options("https://server.test"))


def test_api_key_is_not_sent_unencrypted_to_public_addresses(mock_public_dns, model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="vllm_server_allow_http"):
        run_training(model_directory, tmp_path, **get_server_options("http://server.test"))


def test_redirects_are_not_followed(model_directory, tmp_path):
    requested_paths = []

    class RedirectHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/redirected")
            self.end_headers()

    with start_mock_server(RedirectHandler) as url, pytest.raises(rlkit.RunError, match="Redirects are not followed"):
        run_training(model_directory, tmp_path, **get_server_options(url))
    assert requested_paths == ["/info"]
