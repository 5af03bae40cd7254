"""Packs: their contents, their attention masks, and the fallback for models that cannot use them."""

import itertools
import re

import internals
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import load_model
from training import read_completions, run_training

import rlkit

BLOCK_SIZE = 128
# A group's shape is its prompt length and its sample lengths.
group_shapes = st.tuples(st.integers(1, 200), st.lists(st.integers(1, 150), min_size=1, max_size=4))


def create_groups(shapes, samples_per_unit=1):
    groups = []
    for prompt_length, sample_lengths in shapes:
        samples = [rlkit.Sample([9] * length, None, "stop", "") for length in sample_lengths * samples_per_unit]
        groups.append(rlkit.Group(rlkit.Prompt([9] * prompt_length), samples))
    return groups


def count_input_tokens(groups):
    """A prompt counts once, and a sample's last token is not an input."""
    return sum(len(group.prompt.ids) + sum(len(sample.ids) - 1 for sample in group.samples) for group in groups)


def count_padded_tokens(groups):
    lengths = [len(group.prompt.ids) + len(sample.ids) - 1 for group in groups for sample in group.samples]
    return len(lengths) * max(lengths)


def test_forward_pass_has_each_prompt_once_and_no_zero_advantage_samples(model_directory, tmp_path):
    token_counts = []

    def record_token_count(module, inputs):
        if torch.is_grad_enabled():
            token_counts.append(inputs[0].numel())

    model = load_model(model_directory)
    model.get_input_embeddings().register_forward_pre_hook(record_token_count)
    options = {"max_steps": 1, "reward_funcs": ["tasks:score_with_ties"], "prompts_per_step": 6}
    run_training(model_directory, tmp_path, {"model": model}, **options)
    trained_samples = [sample for sample in read_completions(tmp_path) if sample["advantage"]]
    assert 0 < len(trained_samples) < 24
    prompt_tokens = sum(len(ids) for ids in {tuple(sample["prompt_ids"]) for sample in trained_samples})
    completion_tokens = sum(len(sample["completion_ids"]) - 1 for sample in trained_samples)
    assert token_counts == [prompt_tokens + completion_tokens]


@pytest.mark.parametrize(
    "layout, count_tokens", [("shared_prefix", count_input_tokens), ("padded", count_padded_tokens)]
)
@given(st.lists(group_shapes, min_size=1), st.integers(1, 900), st.sampled_from([1, 2]), st.integers(1, 4))
def test_packs_are_balanced_and_contain_each_sample_or_pair_once(
    layout, count_tokens, shapes, max_tokens, samples_per_unit, rank_count
):
    def list_units(groups):
        return [
            (id(group.prompt), *map(id, unit))
            for group in groups
            for unit in itertools.batched(group.samples, samples_per_unit)
        ]

    groups = create_groups(shapes, samples_per_unit)
    packs_by_rank = internals.plan_packs(groups, max_tokens, samples_per_unit, rank_count, layout)
    packs = list(itertools.chain(*packs_by_rank))
    assert sorted(list_units(itertools.chain(*packs))) == sorted(list_units(groups))
    assert all(count_tokens(pack) <= max_tokens or len(list_units(pack)) == 1 for pack in packs)
    tokens_by_rank = [sum(map(count_input_tokens, rank_packs)) for rank_packs in packs_by_rank]
    assert len(tokens_by_rank) == rank_count
    assert max(tokens_by_rank) - min(tokens_by_rank) <= max(map(count_input_tokens, packs))


@given(st.lists(group_shapes, min_size=1, max_size=3), st.sampled_from([None, 7, 300]))
def test_block_mask_covers_the_dense_mask(shapes, window_size):
    dense_mask, block_mask = internals.build_attention_masks(create_groups(shapes), window_size)
    blocks = dense_mask.unflatten(0, (-1, BLOCK_SIZE)).unflatten(2, (-1, BLOCK_SIZE))
    for row in range(len(blocks)):
        full_columns = set(block_mask.full_kv_indices[0, 0, row, : block_mask.full_kv_num_blocks[0, 0, row]].tolist())
        partial_columns = set(block_mask.kv_indices[0, 0, row, : block_mask.kv_num_blocks[0, 0, row]].tolist())
        nonempty_columns = {column for column in range(len(blocks)) if blocks[row, :, column].any()}
        assert not full_columns & partial_columns
        assert all(blocks[row, :, column].all() for column in full_columns)
        if window_size:
            assert full_columns | partial_columns >= nonempty_columns
        else:
            assert full_columns | partial_columns == nonempty_columns


def test_small_undeclared_logit_scale_selects_padded_batches_in_bf16(model_directory, tmp_path, capsys):
    def scale_logits(module, inputs, output):
        output.logits = output.logits / 1.05

    model = load_model(model_directory)
    model.register_forward_hook(scale_logits)
    run_training(model_directory, tmp_path, {"model": model}, bf16=True)
    assert re.search("Training on padded batches.* transforms its logits", capsys.readouterr().err)


def test_vision_encoder_layers_use_activation_checkpointing(get_tiny_model, tmp_path):
    model_directory = get_tiny_model("qwen2_5_vl")
    model = load_model(model_directory)
    layer = model.model.visual.blocks[0]
    layer_calls = []
    attention_calls = []
    layer.register_forward_pre_hook(lambda *_: layer_calls.append(torch.is_grad_enabled()))
    layer.attn.register_forward_pre_hook(lambda *_: attention_calls.append(torch.is_grad_enabled()))
    run_training(model_directory, tmp_path, {"model": model}, dataset_name="tasks:create_image_rows")
    assert sum(layer_calls) > 0
    assert sum(attention_calls) == 2 * sum(layer_calls)
