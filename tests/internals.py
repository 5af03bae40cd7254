"""Access to undocumented parts of rlkit, in one module so that renaming them changes no test."""

import torch
from tiny_models import create_tokenizer

import rlkit


def get_master_weights(run):
    """Return the optimizer's fp32 tensors by parameter name."""
    return run.optimizer.masters


def force_padded_layout(monkeypatch):
    monkeypatch.setattr(rlkit.Policy, "get_unsupported_reason", lambda *_: "the test forces it")


def force_compilation(monkeypatch):
    monkeypatch.setattr(rlkit, "get_shared_memory_bytes", lambda device: 2**18)


def force_flash_attention(monkeypatch):
    monkeypatch.setattr(rlkit, "supports_flash_attention", lambda device, dtype: True)


def plan_packs(groups, max_tokens, samples_per_unit, rank_count, layout):
    """Return a list of packs for each rank. A pack is a list of groups."""
    return rlkit.plan_packs(groups, max_tokens, samples_per_unit, rank_count, layout)


def build_attention_masks(groups, window_size):
    """Return the dense boolean mask (T, T) and the FlexAttention block mask of one pack."""
    inputs = rlkit.build_pack(groups, torch.device("cpu"), pad_to_blocks=True).inputs
    dense_mask = rlkit.build_dense_mask(inputs, window_size, torch.float32)[0, 0] == 0
    return dense_mask, rlkit.build_block_mask(inputs, window_size)


def round_stochastically(values, seed):
    return rlkit.round_stochastically(values, seed)


def create_transformers_generator(model):
    return rlkit.TransformersGenerator(model, create_tokenizer())


def read_rows(path):
    return rlkit.read_file(path, "prompt")


def encode_texts(tokenizer, texts, is_plain_text):
    return rlkit.encode_texts(tokenizer, texts, is_plain_text)


def load_reward_functions(config):
    return rlkit.load_reward_functions(config, None)


def set_available_host_bytes(monkeypatch, byte_count):
    monkeypatch.setattr(rlkit, "get_available_host_bytes", lambda: byte_count)
