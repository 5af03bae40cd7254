"""The quick start's task: add two digits, then emit the EOS token."""

import itertools
import random
import re
from typing import Any

TEST_ROW_COUNT = 16


def sums(split: str) -> list[dict[str, Any]]:
    """Return a split of the 81 sums of 1 to 9: `TEST_ROW_COUNT` rows for "test", and the rest for "train"."""
    pairs = list(itertools.product(range(1, 10), repeat=2))
    random.Random(0).shuffle(pairs)
    split_pairs = {"test": pairs[:TEST_ROW_COUNT], "train": pairs[TEST_ROW_COUNT:]}[split]
    return [{"prompt": f"What is {first} + {second}?", "answer": first + second} for first, second in split_pairs]


def correct(completions: list[Any], answer: list[int], finish_reasons: list[str], **_: Any) -> list[float]:
    """Return 1 for each completion that is not truncated and whose last number equals `answer`."""
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [
        float(finish_reason == "stop" and re.findall(r"\d+", text)[-1:] == [str(expected)])
        for text, expected, finish_reason in zip(texts, answer, finish_reasons, strict=True)
    ]
