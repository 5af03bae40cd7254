"""`patch_multi_step_decoding` with vLLM's real asynchronous scheduler, and a simulation of its GPU model runner.

The simulated model reads its context back through the block table, so a wrong position, a missing block or a wrongly
cached block changes the tokens. tests/test_gpu.py has the same checks with the real runner.
"""

import random
import zlib
from concurrent.futures import Future
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from tiny_models import EOS_ID, VOCABULARY, WORDS
from training import requires_vllm
from vllm_engines import assert_preempts_and_decodes_several_steps, get_engine_core, get_worker, start_generator

import rlkit

pytestmark = [pytest.mark.vllm, requires_vllm, pytest.mark.skipif(torch.cuda.is_available(), reason="simulates a GPU")]
BLOCK_SIZE = 32
STATE_BLOCK_SIZE = 50
MAX_MODEL_LENGTH = 160


def predict_token(context, seed):
    """Return a token id and its log-prob. EOS has probability 1/50."""
    value = zlib.crc32(repr((context, seed)).encode())
    return EOS_ID if value % 50 == 0 else VOCABULARY.index(WORDS[value // 50 % 40]), -(value % 1024) / 256


def generate_reference(prompt, sampling, index):
    stop_ids = [*sampling.stop_ids, *map(VOCABULARY.index, sampling.stop)]
    sample = rlkit.Sample([], [], "length", "")
    while len(sample.ids) < sampling.max_tokens and sample.finish == "length":
        token, logprob = predict_token(prompt.ids + sample.ids, prompt.seed + index)
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        sample.finish = "stop" if token in stop_ids else "length"
    return sample


class SimulatedRunner:
    """Like the GPU runner, it keeps each request's tokens and position, and receives only new blocks."""

    def __init__(self):
        self.cache = {}  # token ids by block and offset
        self.requests = {}
        self.scheduled_counts = {}
        self.predictions = []
        self.execute_model_state = None
        self.cudagraph_manager = SimpleNamespace(run_fullgraph=self.run_model)
        self.block_tables = SimpleNamespace(cp_size=1)
        self.cache_config = SimpleNamespace()
        self.attn_groups = [[create_attention_group("FlashAttentionBackend")]]
        self.attn_groups.append([create_attention_group("QwenGDNAttentionBackend", "MambaSpec")])

    def execute_model(self, batch, non_block):
        for new in batch.scheduled_new_reqs:
            self.requests[new.req_id] = SimpleNamespace(
                ids=list(new.prefill_token_ids),
                blocks=list(new.block_ids[0]),
                position=new.num_computed_tokens,
                prefill_length=len(new.prefill_token_ids),
                seed=new.sampling_params.seed,
            )
        cached = batch.scheduled_cached_reqs
        for key, position, blocks in zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True):
            assert position == self.requests[key].position
            self.requests[key].blocks += blocks[0] if blocks else []
        self.scheduled_counts = dict(batch.num_scheduled_tokens)
        if not self.scheduled_counts:
            self.predictions = []
            return self.sample_tokens(None, non_block)
        requests = [self.requests[key] for key in self.scheduled_counts]
        is_prefilling = np.array([request.position < request.prefill_length for request in requests])
        if batch.total_num_scheduled_tokens == len(requests):
            self.cudagraph_manager.run_fullgraph("decode")
        else:
            self.run_model(None)
        input_batch = SimpleNamespace(req_ids=list(self.scheduled_counts), is_prefilling_np=is_prefilling)
        self.execute_model_state = SimpleNamespace(input_batch=input_batch)
        return create_future(None)

    def advance_inputs(self, batch):
        """Only a scheduled step moves a recurrent state to its next block."""
        assert all(self.requests[key].position % STATE_BLOCK_SIZE for key in batch.req_ids)

    def run_model(self, graph_key):
        self.predictions = [self.run_request(self.requests[key], count) for key, count in self.scheduled_counts.items()]

    def sample_tokens(self, grammar_output, non_block):
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        assert self.execute_model_state or not self.scheduled_counts
        self.execute_model_state = None
        predictions = self.predictions
        tokens = np.array([[token or 0] for token, _ in predictions])
        logprobs = LogprobsLists(tokens, np.array([[logprob] for _, logprob in predictions]), np.ones(len(tokens), int))
        token_ids = [[] if token is None else [token] for token, _ in predictions]
        output = ModelRunnerOutput(list(self.scheduled_counts), sampled_token_ids=token_ids, logprobs=logprobs)
        return create_future(output)

    def run_request(self, request, token_count):
        end = request.position + token_count
        assert end <= MAX_MODEL_LENGTH
        slots = [(request.blocks[index // BLOCK_SIZE], index % BLOCK_SIZE) for index in range(end)]
        self.cache.update(zip(slots[request.position :], request.ids[request.position : end], strict=True))
        request.position = end
        if end < len(request.ids):
            return None, 0.0
        token, logprob = predict_token([self.cache[slot] for slot in slots], request.seed)
        request.ids.append(token)
        return token, logprob


def create_future(value):
    future = Future()
    future.set_result(value)
    return future


def create_attention_group(backend_name, spec_name="FullAttentionSpec"):
    spec = type(spec_name, (), {"block_size": STATE_BLOCK_SIZE})()
    return SimpleNamespace(backend=type(backend_name, (), {}), kv_cache_spec=spec)


@pytest.fixture(scope="module")
def generator(model_directory):
    """The cache holds 24 blocks, which is about five samples of the maximum length."""
    from vllm.platforms.cpu import CpuPlatform

    update_config = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True

    options = {"block_size": BLOCK_SIZE, "num_gpu_blocks_override": 24, "max_model_len": MAX_MODEL_LENGTH}
    options |= {"max_num_batched_tokens": 64, "max_num_seqs": 32}
    with (
        mock.patch.object(CpuPlatform, "check_and_update_config", keep_async_scheduling),
        mock.patch.object(rlkit, "patch_vllm_for_speed"),
    ):
        generator = start_generator(model_directory, **options)
    with closing(generator), ExitStack() as cleanup:
        runner = SimulatedRunner()
        executor = get_engine_core(generator).model_executor
        executor.execute_model = runner.execute_model
        executor.sample_tokens = runner.sample_tokens
        cleanup.enter_context(mock.patch.object(get_worker(generator), "model_runner", runner))
        cleanup.enter_context(mock.patch.object(rlkit, "advance_decode_inputs", SimulatedRunner.advance_inputs))
        cleanup.enter_context(mock.patch.object(rlkit, "set_logprobs_mode", return_value=True))
        rlkit.patch_vllm_for_speed(generator.llm, cleanup)
        yield generator


def create_prompts(rng, count):
    lengths = [rng.randint(1, 70) for _ in range(count)]
    return [rlkit.Prompt(rng.choices(range(11, 40), k=length), seed=rng.randrange(10**6)) for length in lengths]


def assert_matches_reference(groups, prompts, sampling):
    for samples, prompt in zip(groups, prompts, strict=True):
        assert samples == [generate_reference(prompt, sampling, index) for index in range(sampling.n)]


@pytest.mark.parametrize("seed", range(8))
def test_samples_are_exact_with_preemption_and_cached_prefixes(generator, seed):
    rng = random.Random(seed)
    prompts = create_prompts(rng, 4)
    sampling = rlkit.Sampling(6, MAX_MODEL_LENGTH - max(len(prompt.ids) for prompt in prompts), stop_ids=[EOS_ID])
    with assert_preempts_and_decodes_several_steps(generator):
        groups = generator.sample(prompts, sampling, lambda: None)
    assert_matches_reference(groups, prompts, sampling)

    # A second turn finds the first turn's blocks in the prefix cache.
    continued = [rlkit.Prompt((prompts[-1].ids + sample.ids)[:150] + [12], seed=seed) for sample in groups[-1]]
    sampling = rlkit.Sampling(2, 9, stop_ids=[EOS_ID])
    assert_matches_reference(generator.sample(continued, sampling, lambda: None), continued, sampling)


def test_sample_ends_at_its_stop_string(generator):
    prompts = create_prompts(random.Random(0), 2)
    sampling = rlkit.Sampling(8, 60, stop=[WORDS[15]], stop_ids=[EOS_ID])
    groups = generator.sample(prompts, sampling, lambda: None)
    assert any(sample.ids[-1] == VOCABULARY.index(WORDS[15]) for sample in groups[0] + groups[1])
    assert_matches_reference(groups, prompts, sampling)


def test_prefetching_is_paced_in_decode_steps(generator):
    """Counting scheduler calls instead would finish the second batch while the first is collected."""
    prompts = [rlkit.Prompt([12], seed=1)]
    short_sampling = rlkit.Sampling(2, 64)
    long_sampling = rlkit.Sampling(4, 90)
    with mock.patch(f"{__name__}.EOS_ID", VOCABULARY.index(WORDS[0])):  # so that no sample ends early
        generator.engine_step_count = 0
        for sampling in (short_sampling, long_sampling):
            generator.start(prompts, sampling, lambda: None)
        generator.sample(prompts, short_sampling, lambda: None)
        assert len(generator.unfinished_ids) == 4
        assert_matches_reference(generator.sample(prompts, long_sampling, lambda: None), prompts, long_sampling)


@pytest.mark.parametrize(
    "attributes",
    [
        {"attn_groups": [[create_attention_group(name)] for name in ("FlashAttentionBackend", "FlashInferBackend")]},
        {"block_tables": SimpleNamespace(cp_size=2)},
        {"cache_config": SimpleNamespace(use_replayssm=True)},
        {"cudagraph_manager": None},
    ],
)
def test_runner_that_cannot_replay_is_not_patched(generator, attributes):
    executor = get_engine_core(generator).model_executor
    sample_tokens = executor.sample_tokens
    with mock.patch.multiple(get_worker(generator).model_runner, **attributes), ExitStack() as cleanup:
        rlkit.patch_multi_step_decoding(generator.llm, cleanup)
        assert executor.sample_tokens is sample_tokens
