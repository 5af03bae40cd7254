"""Weights and images arrive at the server bit for bit."""

import base64

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from servers import (
    assert_delta_syncs_are_exact,
    assert_remote_run_equals_local,
    post_json,
    start_fault_injection_server,
    wait_until_healthy,
)
from tasks import create_image_rows, encode_png

import rlkit
import server as server_module


def apply_encoded_delta(old_tensor, new_tensor, path):
    """Encode the difference as the client does, and apply it to a copy of `old_tensor` as the server does."""
    path.write_bytes(b"".join(rlkit.encode_tensor("weight", new_tensor, old_tensor)))
    result = old_tensor.clone()
    (frame,) = server_module.index_upload(path, {"weight": result}, is_patch=True)
    server_module.apply_frame(torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8), frame, result)
    return result


@given(
    dtypes=st.sampled_from([(torch.bfloat16, torch.int16), (torch.float32, torch.int32)]),
    size=st.integers(1, 3000),
    changed_fraction=st.sampled_from([0, 0.002, 0.1, 1]),
)
def test_delta_encoding_is_lossless(tmp_path_factory, dtypes, size, changed_fraction):
    """Random bit patterns include NaNs and negative zero."""
    float_dtype, integer_dtype = dtypes
    torch.manual_seed(size)
    old_bits, random_bits = torch.randint(256, (2, size * float_dtype.itemsize), dtype=torch.uint8).view(integer_dtype)
    new_bits = torch.where(torch.rand(size) < changed_fraction, random_bits, old_bits)
    path = tmp_path_factory.getbasetemp() / "delta"
    result = apply_encoded_delta(old_bits.view(float_dtype), new_bits.view(float_dtype), path)
    assert result.view(integer_dtype).equal(new_bits)


def test_bf16_weights_are_exact_after_50_delta_syncs(model_directory, tmp_path):
    with start_fault_injection_server(model_directory, tmp_path, dtype="bfloat16") as server:
        assert_delta_syncs_are_exact(server, model_directory, tmp_path / "run", replica_count=1, bf16=True)


@pytest.fixture(scope="module")
def vision_server(get_tiny_model, tmp_path_factory):
    with start_fault_injection_server(get_tiny_model("qwen2_5_vl"), tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.xdist_group("vision_server")
def test_remote_training_with_images_equals_local_training(vision_server, get_tiny_model, tmp_path):
    options = {"dataset_name": "tasks:create_image_rows", "prompts_per_step": 6}
    assert_remote_run_equals_local(get_tiny_model("qwen2_5_vl"), tmp_path, vision_server.url, **options)


@pytest.mark.xdist_group("vision_server")
def test_image_field_is_not_interpreted_as_a_path(vision_server, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(encode_png(create_image_rows()[0]["images"][0]))
    prompt = {"ids": [9], "text": "<|image_pad|>", "images": [base64.b64encode(bytes(path)).decode()]}
    wait_until_healthy(vision_server)
    response = post_json(vision_server, "/generate", prompts=[prompt]).json()
    assert response["status"] == 400
    assert "cannot identify image" in response["error"]
