"""Datasets and reward functions for the tiny models."""

import io
import random
import zlib

from PIL import Image
from tiny_models import WORDS


def create_rows(split="train"):
    rng = random.Random(split)
    return [{"prompt": " ".join(rng.choices(WORDS, k=rng.randint(2, 9))), "level": index % 3} for index in range(12)]


def create_long_rows(split="train"):
    """Prompts have 20 to 400 words, so that they span several attention blocks."""
    rng = random.Random(0)
    return [row | {"prompt": " ".join(rng.choices(WORDS, k=rng.randint(20, 400)))} for row in create_rows()]


def create_image_rows(split="train"):
    """Rows cycle through one, zero and two images."""
    rng = random.Random(split)

    def create_image():
        size = (28 * rng.randint(2, 4), 28 * rng.randint(2, 3))
        return Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))

    return [row | {"images": [create_image() for _ in range((1, 0, 2)[row["level"]])]} for row in create_rows(split)]


def encode_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def score_even_tokens(completion_ids, **_):
    """The fraction of even token ids, which a tiny model learns quickly."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def score_with_ties(completion_ids, level, **_):
    """Pseudo-random scores with ties and unscored samples. Constant at level 0."""
    hashes = [zlib.crc32(bytes(ids)) % 7 for ids in completion_ids]
    scores = [None if value == 0 else value // 2 for value in hashes]
    return [score if row_level else 0.5 for score, row_level in zip(scores, level, strict=True)]
