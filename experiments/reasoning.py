r"""A task from reasoning-gym (Stojanovski et al., 2025; Apache 2.0), which generates problems and scores answers.

    accelerate launch rlkit.py --config grpo.yaml --max_completion_length 64 \
        --dataset_name experiments/reasoning.py:problems --reward_funcs experiments/reasoning.py:solved

Before you choose another task, read its `score_answer`: some evaluate the model's text as code.
"""

import json
import re
from typing import Any

import reasoning_gym

TASK = "chain_sum"
OPTIONS = {"min_terms": 2, "max_terms": 3, "min_digits": 1, "max_digits": 1}
SIZES = {"test": 64, "train": 2048}


def problems(split: str) -> list[dict[str, Any]]:
    """Return a split's rows. Questions are deduplicated, so that the splits are disjoint."""
    entries = reasoning_gym.create_dataset(TASK, size=sum(SIZES.values()), seed=0, **OPTIONS)
    entries_by_question = {entry["question"]: entry for entry in entries}
    rows = [{"prompt": question, "entry": json.dumps(entry)} for question, entry in entries_by_question.items()]
    return {"test": rows[: SIZES["test"]], "train": rows[SIZES["test"] :]}[split]


def solved(completions: list[Any], entry: list[str], **_: Any) -> list[float]:
    """Return the task's score for the last number in each completion."""
    score_answer = reasoning_gym.get_score_answer_fn(TASK)
    texts = [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]
    answers = [(re.findall(r"-?\d+", text) or [None])[-1] for text in texts]
    return [score_answer(answer, json.loads(entry_json)) for answer, entry_json in zip(answers, entry, strict=True)]
