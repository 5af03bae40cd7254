"""Start and inspect vLLM engines. The tests' accesses to VllmGenerator's internals are all here."""

from contextlib import contextmanager
from unittest import mock

import torch
from reference import get_samples
from step_recorder import record_steps
from tiny_models import EOS_ID
from training import run_training

import rlkit

SERVER_OPTIONS = {"use_vllm": True, "enforce_eager": True, "max_model_len": 256, "gpu_memory_utilization": 0.05}


def start_generator(model_directory, dtype=torch.float32, **options):
    defaults = {
        "enforce_eager": True,
        "load_format": "dummy",
        "max_model_len": 560,
        "kv_cache_memory_bytes": 2**27,
        "gpu_memory_utilization": 0.05,
    }
    return rlkit.VllmGenerator(model_directory, dtype, **defaults | options)


@contextmanager
def keep_open(generator):
    """Make `close` only abort the requests, so that several runs can use the engine."""
    with mock.patch.object(generator, "close", generator.abort_requests):
        yield generator


def get_worker(generator):
    return generator.llm.collective_rpc(lambda worker: worker)[0]


def get_engine_core(generator):
    return generator.llm.llm_engine.engine_core.engine_core


def count_unfinished_requests(generator):
    return get_engine_core(generator).scheduler.get_num_unfinished_requests()


@contextmanager
def assert_preempts_and_decodes_several_steps(generator):
    scheduler = get_engine_core(generator).scheduler
    with (
        mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
        mock.patch.object(rlkit, "merge_decode_outputs", wraps=rlkit.merge_decode_outputs) as merge,
    ):
        yield
    assert preempt.called
    assert merge.called


def mark_asleep(generator):
    generator.is_asleep = True


@contextmanager
def discard_weight_updates(generator):
    """After the first sync, restore the engine's parameters whenever it has loaded new ones."""
    worker = get_worker(generator)
    original_reload = worker.reload_weights
    first_values = {}

    def reload_and_restore(*arguments, **options):
        original_reload(*arguments, **options)
        for name, parameter in worker.get_model().named_parameters():
            parameter.data.copy_(first_values.setdefault(name, parameter.detach().clone()))

    with mock.patch.object(worker, "reload_weights", reload_and_restore):
        yield


@contextmanager
def assert_exact_checksums(generator_class):
    """Every sync reads back the checksums that were sent. `train` alone tolerates repacked layers."""
    original_load = generator_class.load
    checksum_pairs = []

    def load_and_record(self, version, weights):
        weights = list(weights)
        received = original_load(self, version, weights)
        checksum_pairs.append((received, rlkit.checksums(weights)))
        return received

    with mock.patch.object(generator_class, "load", load_and_record):
        yield
    assert checksum_pairs
    for received, sent in checksum_pairs:
        assert received == sent


def assert_prefetched_requests_continue(generator, model_directory, output_directory, dataset_name):
    """The 12 prompts recur, so a cache entry from older weights would fail the log-prob check."""
    original_load = generator.load
    unfinished_counts = []

    def count_and_load(version, weights):
        unfinished_counts.append(count_unfinished_requests(generator))
        return original_load(version, weights)

    options = {"max_staleness": 2, "max_steps": 6, "learning_rate": 3e-3, "max_completion_length": 120, "bf16": False}
    with mock.patch.object(generator, "load", count_and_load), record_steps() as steps:
        arguments = {"generator": generator}
        run = run_training(model_directory, output_directory, arguments, dataset_name=dataset_name, **options)
    assert max(unfinished_counts) > 0
    assert [metrics["staleness"] for metrics in run.history] == [0, 1, 2, 2, 2, 2]
    samples = [sample for step in steps for sample in get_samples(step.groups)]
    assert len(samples) == 6 * 3 * 4
    assert all(sample.ids[-1] == EOS_ID or len(sample.ids) == 120 for sample in samples)
