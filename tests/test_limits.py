"""Input beyond a limit is refused quickly, and valid input needs bounded memory."""

import json
import math
import os
import re
import secrets
from pathlib import Path

import pytest
import requests
import torch
import xxhash
from processes import start_server, wait_until
from tiny_models import BOS_ID, create_tokenizer, load_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import run_training

import rlkit

MAX_BATCH_SAMPLES = 2**20


@pytest.mark.parametrize(
    "options",
    [
        {"num_generations": 10**8},
        {"prompts_per_step": 10**8},
        {"prompts_per_step": 2**10, "num_generations": 2**10 + 1},
        {"per_device_train_batch_size": 2**11, "gradient_accumulation_steps": 2**11},
        {"num_generations_eval": 10**8},
        {"per_device_eval_batch_size": 2**11, "num_generations_eval": 2**11},
    ],
    ids="-".join,
)
def test_config_refuses_oversized_batch(options):
    with pytest.raises(ValueError, match=rf"{MAX_BATCH_SAMPLES}|{MAX_BATCH_SAMPLES:,}|2\*\*20"):
        rlkit.Config(**options)


def test_config_accepts_batch_at_limit():
    config = rlkit.Config(prompts_per_step=2**10, num_generations=2**10)
    assert config.prompts_per_step * config.num_generations == MAX_BATCH_SAMPLES


@pytest.mark.parametrize("is_chat", [False, True])
def test_oversized_prompt_is_dropped_before_tokenization(model_directory, tmp_path, monkeypatch, capsys, is_chat):
    tokenizer = create_tokenizer()
    encode = type(tokenizer)._encode_plus

    def encode_short_text(self, text, *arguments, **options):
        assert max(map(len, [text] if isinstance(text, str) else text), default=0) < 10**6
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(type(tokenizer), "_encode_plus", encode_short_text)
    texts = ["w1 " * 10**7, "w2"]
    rows = [{"prompt": [{"role": "user", "content": text}] if is_chat else text} for text in texts]
    run = run_training(model_directory, tmp_path, {"train_dataset": rows, "processing_class": tokenizer}, max_steps=0)
    output = capsys.readouterr().err
    assert len(run.train_prompts) == 1
    assert "1 of 2" in output
    assert len(output) < 10**5


class LargestTensorRecorder(TorchDispatchMode):
    max_bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.max_bytes = max([self.max_bytes, *sizes])
        return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests the CPU attention path")
@pytest.mark.parametrize(
    "architecture, prompt_lengths",
    [("qwen3", [500] * 12), pytest.param("qwen3", [6000], marks=pytest.mark.slow), ("mistral", [500] * 12)],
    ids=["many prompts", "one prompt", "sliding window"],
)
def test_cpu_attention_allocates_no_dense_mask_for_long_pack(get_tiny_model, tmp_path, architecture, prompt_lengths):
    model_directory = get_tiny_model(architecture, max_position_embeddings=8192, num_hidden_layers=1)
    arguments = {"train_dataset": [{"prompt": "w1 " * length} for length in prompt_lengths]}
    arguments["reward_funcs"] = [lambda completions: list(range(len(completions)))]
    options = {"prompts_per_step": len(prompt_lengths), "num_generations": 2, "max_completion_length": 2}
    with LargestTensorRecorder() as recorder:
        run = run_training(model_directory, tmp_path, arguments, micro_batch_tokens=8192, max_steps=1, **options)
    assert run.history[0]["trained_tokens"] > sum(prompt_lengths)
    dense_mask_bytes = 4 * sum(prompt_lengths) ** 2
    assert 0 < recorder.max_bytes < dense_mask_bytes / 2


@pytest.fixture(scope="module")
def server(model_directory, tmp_path_factory):
    with start_server(model_directory, tmp_path_factory.mktemp("server"), use_vllm=False) as process:
        wait_until(lambda: send_request(process, "GET", "/health").ok)
        yield process


def send_request(server, method, route, **request):
    headers = {"Authorization": f"Bearer {os.environ['RLKIT_API_KEY']}"}
    return requests.request(method, server.url + route, headers=headers, timeout=60, **request)


def parse_strict_json(response):
    return json.loads(response.text, parse_constant=pytest.fail)


def read_peak_memory(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.xdist_group("limits_server")
class TestServerLimits:
    @pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="requires procfs")
    @pytest.mark.parametrize(
        "create_body",
        [
            pytest.param(lambda count: {"prompts": [{"ids": [-1] * count}]}, id="ids"),
            pytest.param(lambda count: {"prompts": [{"ids": [-1] * 20}] * (count // 20)}, id="prompts"),
            pytest.param(lambda count: {"prompts": ["w1"], "stop_ids": [-1] * count}, id="stop_ids"),
            pytest.param(lambda count: {"prompts": [{"ids": [1], "images": [1] * count}]}, id="images"),
        ],
    )
    def test_invalid_body_is_refused_with_bounded_memory(self, server, create_body):
        initial_peak = read_peak_memory(server)
        response = send_request(server, "POST", "/generate", json=create_body(10**6))
        assert parse_strict_json(response)["status"] == 400
        assert len(response.content) < 2000
        assert read_peak_memory(server) - initial_peak < 200 * 2**20

    @pytest.mark.parametrize("temperature", [0, 1e-45])
    def test_zero_temperature_is_greedy_with_finite_logprobs(self, server, model_directory, temperature):
        ids = [BOS_ID, 12, 13]
        body = {"prompts": [{"ids": ids}], "n": 3, "max_tokens": 1, "temperature": temperature}
        result = parse_strict_json(send_request(server, "POST", "/generate", json=body))
        expected_token = load_model(model_directory)(torch.tensor([ids])).logits[0, -1].argmax().item()
        assert result["completion_ids"] == [[expected_token]] * 3
        assert all(math.isfinite(logprob) for (logprob,) in result["logprobs"])

    @pytest.mark.parametrize("count", ["1e999", "NaN", "-1", "null"])
    def test_invalid_upload_count_gives_json_error(self, server, count):
        header = f'{{"name": "model.norm.weight", "dtype": "torch.float32", "shape": [64], "count": {count}}}\n'
        name = secrets.token_hex(16)
        send_request(server, "PUT", f"/uploads/{name}", params={"offset": 0}, data=header.encode()).raise_for_status()
        body = {"upload": name, "digest": xxhash.xxh3_64_hexdigest(header.encode()), "version": "invalid"}
        assert parse_strict_json(send_request(server, "POST", "/weights", json=body))["status"] == 400
        assert send_request(server, "GET", "/health").ok
