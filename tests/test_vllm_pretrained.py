"""vLLM with pretrained models, whose tokenizers and image processors the tiny models do not have."""

import random
import re

import pytest
import transformers
from PIL import Image
from processes import start_server
from tiny_models import SMOLLM2, load_model
from training import (
    LOGPROB_DIFFERENCE,
    LOGPROB_TOLERANCE,
    VLLM_OPTIONS,
    get_server_options,
    read_jsonl,
    requires_vllm,
    run_training,
)
from vllm_engines import SERVER_OPTIONS

pytestmark = [pytest.mark.vllm, requires_vllm]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_samples_match_the_regex(tmp_path):
    pattern = r"It is \d\d?"
    arguments = {"train_dataset": [{"prompt": "What is 3 + 4?"}]}
    options = {"system_prompt": "Be brief.", "prompts_per_step": 1, "learning_rate": 1e-6}
    run = run_training(SMOLLM2, tmp_path, arguments, **VLLM_OPTIONS, **options, vllm_structured_outputs_regex=pattern)
    texts = [sample["completion"][0]["content"] for sample in read_jsonl(tmp_path / "completions.jsonl")]
    assert len(texts) == 8
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert all(0 < metrics[LOGPROB_DIFFERENCE] < 10 * LOGPROB_TOLERANCE for metrics in run.history)


@pytest.fixture(scope="module")
def smolvlm_directory(tmp_path_factory):
    """SmolVLM with its first 2 vision and decoder layers, and 1 tile per image instead of 17."""
    directory = tmp_path_factory.mktemp("smolvlm")
    transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False).save_pretrained(directory)
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.num_hidden_layers = 2
    config.vision_config.num_hidden_layers = 2
    load_model(SMOLVLM, config=config).save_pretrained(directory)
    return str(directory)


def assert_smolvlm_trains(model_directory, output_directory, **options):
    colors = random.Random("train").choices(["red", "green", "blue"], k=4)
    rows = [{"prompt": "Name the color.", "image": Image.new("RGB", (64, 48), color)} for color in colors]
    options |= {"prompts_per_step": 1, "max_completion_length": 6, "learning_rate": 1e-5, "temperature": 1.5}
    run = run_training(model_directory, output_directory, {"train_dataset": rows}, **options)
    assert max(metrics[LOGPROB_DIFFERENCE] for metrics in run.history) < 10 * LOGPROB_TOLERANCE
    assert run.history[0]["grad_norm"] > 10 * LOGPROB_TOLERANCE


def test_smolvlm_trains_with_a_colocated_engine(smolvlm_directory, tmp_path):
    assert_smolvlm_trains(smolvlm_directory, tmp_path, algorithm="grpo", **VLLM_OPTIONS)


def test_smolvlm_trains_through_a_server(smolvlm_directory, tmp_path):
    with start_server(smolvlm_directory, tmp_path, **SERVER_OPTIONS) as server:
        options = get_server_options(server.url)
        assert_smolvlm_trains(smolvlm_directory, tmp_path / "run", algorithm="online_dpo", **options)
