"""server.py with fault injection, controlled through files in $CONTROL_DIRECTORY.

The file `fault` holds "KIND SECONDS" and applies to the next generation request:

    raise         Raise a ValueError.
    delay         Report progress for SECONDS before generating.
    stall         Report no progress for SECONDS.
    stall-always  Like stall, for every request.
    nan           Return NaN log-probs.
    offset        Subtract 2 from the log-probs of the last replica, for every request.

Each engine process saves its weights to `weights-PID.pt` after every sync.
"""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import rlkit
import server

CONTROL_DIRECTORY = Path(os.environ["CONTROL_DIRECTORY"])
original_sample = rlkit.TransformersGenerator.sample
original_load = rlkit.TransformersGenerator.load


def consume_fault():
    path = CONTROL_DIRECTORY / "fault"
    with suppress(FileNotFoundError):
        kind, seconds = path.read_text().split()
        if kind not in ("stall-always", "offset"):
            path.unlink()
        return kind, float(seconds)
    return None, 0


def is_last_replica():
    newest_sibling = max(psutil.Process().parent().children(), key=lambda child: (child.create_time(), child.pid))
    return newest_sibling.pid == os.getpid()


def sample_with_fault(self, prompts, sampling, progress):
    kind, seconds = consume_fault()
    if kind == "raise":
        raise ValueError("injected engine error")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if kind == "delay":
            progress()
    groups = original_sample(self, prompts, sampling, progress)
    if kind == "nan" or kind == "offset" and is_last_replica():
        offset = math.nan if kind == "nan" else -2
        for samples in groups:
            for sample in samples:
                sample.logprobs = [logprob + offset for logprob in sample.logprobs]
    return groups


def load_and_save_weights(self, version, weights):
    checksums = original_load(self, version, weights)
    torch.save(dict(self.model.named_parameters()), CONTROL_DIRECTORY / f"weights-{os.getpid()}.pt")
    return checksums


# Outside the __main__ guard, so that spawned engine processes apply the patches too.
rlkit.TransformersGenerator.sample = sample_with_fault
rlkit.TransformersGenerator.load = load_and_save_weights

if __name__ == "__main__":
    server.main()
