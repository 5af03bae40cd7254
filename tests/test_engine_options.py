"""vLLM options that rlkit rejects before it loads any weights. These tests do not need vLLM."""

import pytest
from processes import format_flags
from training import run_training

import rlkit
import server


@pytest.mark.parametrize(
    "engine_options, message",
    [
        ({"quantization": "fp8"}, "quantization is unsupported"),
        ({"speculative_config": {"model": "draft", "num_speculative_tokens": 2}}, "draft model .* random weights"),
        ({"speculative_config": {"method": "eagle", "model": "draft"}}, "draft model .* random weights"),
    ],
)
def test_trainer_rejects_options_whose_weights_it_cannot_sync(tmp_path, engine_options, message):
    with pytest.raises(rlkit.RunError, match=message):
        run_training(str(tmp_path / "missing"), tmp_path / "run", use_vllm=True, vllm_engine_kwargs=engine_options)


def test_server_rejects_quantization(tmp_path, monkeypatch):
    options = {
        "model": str(tmp_path / "missing"),
        "port": 0,
        "use_vllm": True,
        "engine_kwargs": {"quantization": "fp8"},
    }
    monkeypatch.setattr("sys.argv", ["server.py", *format_flags(options)])
    monkeypatch.setattr(rlkit, "require_vllm", lambda: None)
    with pytest.raises(SystemExit, match="quantization is unsupported"):
        server.main()
