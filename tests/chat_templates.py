"""A byte-level tokenizer with the chat templates of released models, read from the installed trl package."""

import importlib.util
from pathlib import Path

import transformers
from tiny_models import SPECIAL_TOKENS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTE_VOCABULARY = [*SPECIAL_TOKENS, "<answer>", "</answer>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
BYTE_MODEL_OVERRIDES = {"vocab_size": len(BYTE_VOCABULARY), "max_position_embeddings": 4096}


def read_chat_template(name):
    package_directory = Path(importlib.util.find_spec("trl").origin).parent
    return (package_directory / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def create_byte_tokenizer(template_name="qwen3"):
    """Decoding inverts encoding exactly. The tokenizer adds no BOS token, and marks the answer tags as special."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(BYTE_VOCABULARY)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_chat_template(template_name),
        extra_special_tokens=["<answer>", "</answer>"],
        **dict(zip(["pad_token", "eos_token", "unk_token", "bos_token"], SPECIAL_TOKENS, strict=True)),
    )


def decode_prompts(run):
    return [run.processor.decode(prompt.ids) for prompt in run.train_prompts]
