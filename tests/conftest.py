import functools
import gc
import os

os.environ.update(WANDB_MODE="offline", VLLM_NO_USAGE_STATS="1", RLKIT_API_KEY="token-for-tests")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_ERROR_REPORTING="false")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # subprocesses share the cores with the other xdist workers
if "HF_HUB_ETAG_TIMEOUT" in os.environ:  # the HTTP client overflows above 2**31 ms
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 2_000_000))

gc.set_threshold(100_000)  # imports and test collection create millions of long-lived objects

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("processes", "reference", "training")
from tiny_models import write_model  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # faster on tiny models, and reductions are bit-identical across processes


@pytest.fixture(autouse=True)
def freeze_garbage_collector():
    """Exclude library objects from the garbage collection at the end of `train`."""
    gc.freeze()


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """Return a function that maps an architecture name to a cached model directory."""

    @functools.cache
    def write_once(architecture, **overrides):
        return write_model(architecture, tmp_path_factory.mktemp(architecture), **overrides)

    return write_once


@pytest.fixture(scope="session")
def model_directory(get_tiny_model):
    return get_tiny_model("qwen3")
