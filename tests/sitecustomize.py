"""Python imports this module at startup in the tests' subprocesses, whose PYTHONPATH includes this directory.

The garbage collector's scans of torch, transformers and vLLM objects are a quarter of a short process's CPU time.
"""

import atexit
import gc


def freeze_survivors(phase, info):
    """Exclude the survivors of a full collection from later ones, which vLLM requests repeatedly."""
    if phase == "stop" and info["generation"] == 2:
        gc.freeze()


gc.set_threshold(1_000_000)
gc.callbacks.append(freeze_survivors)
atexit.register(gc.freeze)
