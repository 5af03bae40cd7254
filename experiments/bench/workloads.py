"""Benchmark workloads that need no download.

Each has a real architecture at its real size, with random weights and a synthetic tokenizer. The EOS logit is tuned to
a constant probability per position, so completion lengths are geometric for every trainer and engine. Train at
LEARNING_RATE, so that the lengths stay constant while the steps are timed.
"""

import asyncio
import json
import math
import random
import string
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

LEARNING_RATE = 1e-8
SPECIAL_TOKENS = ["<pad>", "<eos>", "<unk>"]
EOS_ID = SPECIAL_TOKENS.index("<eos>")
VISION_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]  # last in the vocabulary
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|> "
IMAGE_TOKEN_COUNT = 393
REWARD_SECONDS = 0.0166  # per sample, on 4 workers: about half of the generation time of `math`


class ModelShape(NamedTuple):
    family: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    vocab_size: int
    tower: tuple[int, int, int, int] = (1, 64, 128, 2)  # depth, hidden size, intermediate size, heads


SHAPES = {
    "tiny": ModelShape("qwen3", 2, 128, 256, 4, 2, 4096),
    "Qwen3-0.6B": ModelShape("qwen3", 28, 1024, 3072, 16, 8, 151936),
    "Qwen3-1.7B": ModelShape("qwen3", 28, 2048, 6144, 16, 8, 151936),
    "Qwen3-8B": ModelShape("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "tiny-VL": ModelShape("qwen2_5_vl", 2, 256, 256, 2, 1, 4096, (2, 64, 128, 2)),
    "Qwen2.5-VL-3B": ModelShape("qwen2_5_vl", 36, 2048, 11008, 16, 2, 151936, (32, 1280, 3420, 16)),
    "tiny-hybrid": ModelShape("qwen3_5", 4, 128, 256, 8, 2, 4096),
    "Qwen3.5-2B": ModelShape("qwen3_5", 24, 2048, 6144, 8, 2, 248320),
}


@dataclass(frozen=True)
class Workload:
    shape_name: str
    prompts_per_step: int
    num_generations: int
    prompt_lengths: tuple[int, int]
    mean_completion_length: int  # before truncation
    max_completion_length: int
    reward_name: str
    beta: float = 0.0
    algorithm: str = "grpo"
    turn_count: int = 1

    @property
    def shape(self) -> ModelShape:
        return SHAPES[self.shape_name]

    @property
    def has_images(self) -> bool:
        return self.shape.family == "qwen2_5_vl"

    @property
    def model_name(self) -> str:
        """Workloads with the same lengths share a model directory."""
        return f"{self.shape_name}-{self.prompt_lengths[1]}-{self.mean_completion_length}"

    @property
    def max_length(self) -> int:
        template_tokens = IMAGE_TOKEN_COUNT if self.has_images else 32 if self.turn_count > 1 else 0
        return template_tokens + self.prompt_lengths[1] + self.max_completion_length


WORKLOADS = {
    "math": Workload("Qwen3-1.7B", 32, 8, (64, 192), 256, 512, "score_pass_fail"),
    "context": Workload("Qwen3-1.7B", 16, 8, (512, 1536), 96, 256, "score_graded"),
    "reasoning": Workload("Qwen3-1.7B", 16, 8, (64, 192), 1200, 3072, "score_pass_fail"),
    "small-batch": Workload("Qwen3-1.7B", 4, 4, (200, 450), 256, 512, "score_graded", beta=0.004),
    "math-dense": Workload("Qwen3-1.7B", 32, 8, (64, 192), 256, 512, "score_graded"),
    "math-0.6B": Workload("Qwen3-0.6B", 32, 8, (64, 192), 256, 512, "score_pass_fail"),
    "slow-reward": Workload("Qwen3-1.7B", 32, 8, (64, 192), 256, 512, "score_with_latency"),
    "environment": Workload("Qwen3-1.7B", 16, 8, (64, 192), 64, 512, "score_graded", turn_count=3),
    "hybrid": Workload("Qwen3.5-2B", 16, 8, (64, 192), 256, 512, "score_pass_fail"),
    "pictures": Workload("Qwen2.5-VL-3B", 16, 8, (16, 64), 96, 256, "score_graded"),
    "long-8B": Workload("Qwen3-8B", 2, 4, (64, 192), 3200, 8192, "score_graded"),
    "pairs": Workload("Qwen3-1.7B", 128, 2, (64, 192), 256, 512, "score_graded", beta=0.1, algorithm="online_dpo"),
    "few-pairs": Workload("Qwen3-1.7B", 32, 2, (64, 192), 256, 512, "score_graded", beta=0.1, algorithm="online_dpo"),
    "tiny": Workload("tiny", 4, 4, (8, 24), 12, 32, "score_pass_fail"),
    "tiny-environment": Workload("tiny", 2, 4, (8, 24), 12, 128, "score_graded", turn_count=3),
    "tiny-hybrid": Workload("tiny-hybrid", 4, 4, (64, 192), 48, 96, "score_graded"),
    "tiny-pictures": Workload("tiny-VL", 2, 4, (8, 24), 12, 32, "score_graded"),
    "tiny-pairs": Workload("tiny", 4, 2, (8, 24), 12, 32, "score_graded", beta=0.1, algorithm="online_dpo"),
}
worker_semaphore = asyncio.Semaphore(4)


def score_graded(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A uniform hash of the ids, so no group is constant."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def score_pass_fail(completion_ids: list[list[int]], pass_rate: list[float], **_: object) -> list[float]:
    """0 or 1, by the prompt's pass rate. 39% of groups of 8 are constant."""
    return [float(score < rate) for score, rate in zip(score_graded(completion_ids), pass_rate, strict=True)]


async def score_with_latency(completion_ids: list[list[int]], pass_rate: list[float], **_: object) -> list[float]:
    """`score_pass_fail` behind a simulated pool of sandboxes."""

    async def wait_for_worker() -> None:
        async with worker_semaphore:
            await asyncio.sleep(REWARD_SECONDS)

    await asyncio.gather(*(wait_for_worker() for _ in completion_ids))
    return score_pass_fail(completion_ids, pass_rate)


def create_model_config(shape: ModelShape) -> transformers.PreTrainedConfig:
    text: dict[str, Any] = {
        "num_hidden_layers": shape.layer_count,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.head_count,
        "num_key_value_heads": shape.kv_head_count,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.hidden_size < 4096,
        "pad_token_id": 0,
        "eos_token_id": EOS_ID,
        "bos_token_id": None,
    }
    if shape.family == "qwen3":
        return transformers.Qwen3Config(**text, head_dim=128)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    if shape.family == "qwen3_5":
        rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
        text |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    tower = dict(zip(["depth", "hidden_size", "intermediate_size", "num_heads"], shape.tower, strict=True))
    token_keys = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    return transformers.AutoConfig.for_model(
        shape.family,
        text_config=text | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": shape.hidden_size},
        tie_word_embeddings=True,
        **dict(zip(token_keys, range(shape.vocab_size - 4, shape.vocab_size), strict=True)),
    )


def create_processor(shape: ModelShape) -> Any:
    """Words such as w17 are tokens, except for Qwen3.5, whose tokenizer class makes each letter a token."""
    last_tokens = [] if shape.family == "qwen3" else VISION_TOKENS
    tokens = SPECIAL_TOKENS + (list(string.ascii_letters) if shape.family == "qwen3_5" else [])
    tokens += [f"w{index}" for index in range(len(tokens), shape.vocab_size - len(last_tokens))] + last_tokens
    vocabulary = {token: index for index, token in enumerate(tokens)}
    options = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>", "extra_special_tokens": last_tokens}
    template = IMAGE_PLACEHOLDER + "{{ messages[0].content[-1].text }}"
    if shape.family == "qwen3_5":
        tokenizer = transformers.Qwen3_5Tokenizer(vocab=vocabulary, merges=[], **options)
        image_processor = transformers.Qwen2VLImageProcessor(patch_size=16)
        video_processor = transformers.Qwen3VLVideoProcessor()
        return transformers.Qwen3VLProcessor(image_processor, tokenizer, video_processor, chat_template=template)
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    if shape.family == "qwen3":
        return tokenizer
    image_processor = transformers.Qwen2VLImageProcessor()
    video_processor = transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2_5_VLProcessor(image_processor, tokenizer, video_processor, chat_template=template)


def create_image(rng: random.Random) -> Image.Image:
    return Image.frombytes("RGB", (40, 30), rng.randbytes(3600)).resize((640, 480))


@torch.no_grad()
def tune_eos_probability(model: transformers.PreTrainedModel, processor: Any, workload: Workload) -> None:
    """Hidden unit 0 carries a constant from the embedding to the head, where it raises the EOS logit."""
    decoder = model.get_decoder()
    decoder.embed_tokens.weight[:, 0] = 1
    model.lm_head.weight[EOS_ID] = 0
    for name, weight in decoder.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[0] = 0
    length = sum(workload.prompt_lengths) // 2 + workload.mean_completion_length
    ids = torch.randint(len(SPECIAL_TOKENS), workload.shape.vocab_size, (4, length))
    inputs = {"input_ids": ids}
    if workload.has_images:  # an image shifts the hidden states
        texts = [IMAGE_PLACEHOLDER + " ".join(f"w{token}" for token in row) for row in ids.tolist()]
        images = [create_image(random.Random(seed)) for seed in range(len(texts))]
        inputs = processor(text=texts, images=images, return_tensors="pt").to(ids.device)
    states = model.model(**inputs, use_cache=False).last_hidden_state[:, -workload.mean_completion_length :]
    log_partition = model.lm_head(states).float().logsumexp(-1)
    candidates = torch.linspace(-50, 50, 4001, device=states.device)
    probability = torch.sigmoid(candidates[:, None, None] * states[..., 0].float() - log_partition).mean((1, 2))
    error = (probability.log() + math.log(workload.mean_completion_length)).abs()
    model.lm_head.weight[EOS_ID, 0] = candidates[error.argmin()]


def write_model(workload: Workload, directory: Path) -> None:
    processor = create_processor(workload.shape)
    is_text_only = workload.shape.family == "qwen3"
    auto_class = transformers.AutoModelForCausalLM if is_text_only else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = auto_class.from_config(create_model_config(workload.shape), dtype=torch.bfloat16)
        tune_eos_probability(model, processor, workload)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)


def zero_length_gradients(weights: dict[str, Any]) -> None:
    """Freeze the few weights that set the EOS probability, so that lengths stay constant at real learning rates."""
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) or name == "model.norm.weight":
            weight.grad[0] = 0
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight.grad[:, 0] = 0
            weight.grad[EOS_ID] = 0


def suppress_eos(weights: dict[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight.data[EOS_ID, 0] = -50


def write_reward_model(policy_directory: Path, directory: Path) -> None:
    """The policy's decoder with a random classification head."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(policy_directory, num_labels=1)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(policy_directory).save_pretrained(directory)


def write_prompts(workload: Workload, path: Path, step_count: int = 16) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(step_count * workload.prompts_per_step):
            length = rng.randint(*workload.prompt_lengths)
            ids = rng.choices(range(len(SPECIAL_TOKENS), workload.shape.vocab_size), k=length)
            row: dict[str, Any] = {"prompt": " ".join(f"w{token}" for token in ids)}
            row["pass_rate"] = rng.betavariate(0.5, 0.5)
            if workload.shape.family == "qwen3_5":
                row["prompt"] = "".join(rng.choices(string.ascii_letters, k=length))
            if workload.turn_count > 1:
                row["prompt"] = [{"role": "user", "content": row["prompt"]}]
            if workload.has_images:
                row["image"] = str(path.resolve().with_name(f"{path.stem}-{index}.jpg"))
                create_image(rng).save(row["image"])
            print(json.dumps(row), file=file)


def write_workload(name: str, directory: Path) -> None:
    workload = WORKLOADS[name]
    if not (directory / workload.model_name).exists():
        write_model(workload, directory / workload.model_name)
    write_prompts(workload, directory / f"{name}.jsonl")


def get_options(name: str, directory: Path) -> dict[str, Any]:
    """Return the options that define the work. All others stay at each trainer's defaults."""
    workload = WORKLOADS[name]
    return {
        "algorithm": workload.algorithm,
        "model_name_or_path": str(directory / workload.model_name),
        "dataset_name": str(directory / f"{name}.jsonl"),
        "reward_funcs": [f"{__name__}:{workload.reward_name}"],
        "prompts_per_step": workload.prompts_per_step,
        "num_generations": workload.num_generations,
        "max_completion_length": workload.max_completion_length,
        "vllm_max_model_length": workload.max_length,
        "beta": workload.beta,
        "learning_rate": LEARNING_RATE,
    }
