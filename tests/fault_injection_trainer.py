"""rlkit's CLI for GRPO, printing the distributed layout at each optimizer step.

FAULT=KIND:RANK:STEP injects a fault into that rank's update phase after STEP steps. KIND is raise, die or hang.
"""

import itertools
import os
import signal
import time

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlkit

step_counter = itertools.count()


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def print_layout(optimizer, *_):
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    is_sharded = all(hasattr(parameter, "placements") for parameter in parameters)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    print(f"process {get_rank()} world {world_size} sharded {is_sharded}\n", end="")


def inject_fault(kind):
    print(f"fault at {time.time()}")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "hang":
        time.sleep(600)
    else:
        raise ZeroDivisionError("injected fault")


def compute_advantages_with_fault(rewards, config):
    step = next(step_counter)
    if "FAULT" in os.environ:
        kind, fault_rank, fault_step = os.environ["FAULT"].split(":")
        if get_rank() == int(fault_rank) and step == int(fault_step):
            inject_fault(kind)
    return rlkit.group_advantages(rewards, config)


if __name__ == "__main__":
    register_optimizer_step_pre_hook(print_layout)
    rlkit.main(advantage=compute_advantages_with_fault)
