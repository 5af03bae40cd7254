"""A procedural task that SmolLM2-135M-Instruct cannot yet do: name the largest of four numbers.

    accelerate launch rlkit.py --config largest.yaml

The prefill fixes the answer's format, and only the first number counts, so a gain comes from comparing the numbers.
"""

import random
import re

from rlkit import Row, Text

TEST_ROW_COUNT = 256
TRAIN_ROW_COUNT = 4096


def create_rows(split: str) -> list[Row]:
    """Return the "test" or "train" split. No set of four numbers occurs twice, in any order."""
    rng = random.Random(0)
    problems: dict[frozenset[int], list[int]] = {}
    while len(problems) < TEST_ROW_COUNT + TRAIN_ROW_COUNT:
        numbers = rng.sample(range(10, 100), 4)
        problems[frozenset(numbers)] = numbers
    rows = []
    for numbers in problems.values():
        question = {"role": "user", "content": f"Which is the largest: {', '.join(map(str, numbers))}?"}
        prefill = {"role": "assistant", "content": "The largest is"}
        rows.append({"prompt": [question, prefill], "answer": str(max(numbers))})
    return {"test": rows[:TEST_ROW_COUNT], "train": rows[TEST_ROW_COUNT:]}[split]


def score_first_number(completions: list[Text], answer: list[str], **_: object) -> list[float]:
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    return [float(re.findall(r"\d+", text)[:1] == [expected]) for text, expected in zip(texts, answer, strict=True)]
