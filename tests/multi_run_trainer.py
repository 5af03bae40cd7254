"""Execute several runs in one launch: `multi_run_trainer.py --runs FILE`, where FILE is a JSON list of options.

Rank 0 saves each run's gradients and parameter layout to `layout.pt` in its output_dir.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rlkit


def is_sharded(tensor):
    return hasattr(tensor, "placements")


def train_and_record_layout(options):
    gradients = []
    layout = {"gradients": gradients}

    def record_update(optimizer, *_):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        full_gradients = [p.grad.full_tensor() if is_sharded(p) else p.grad.clone() for p in parameters]
        gradients.append(dict(enumerate(full_gradients)))
        layout["world_size"] = dist.get_world_size() if dist.is_initialized() else 1

    with register_optimizer_step_pre_hook(record_update):
        run = rlkit.train(rlkit.Config(**options))
    parameters = list(run.model.parameters())
    local_count = sum((p.to_local() if is_sharded(p) else p).numel() for p in parameters)
    layout["local_fraction"] = local_count / sum(p.numel() for p in parameters)
    layout["is_sharded"] = all(is_sharded(p) for p in parameters)
    if os.environ.get("RANK", "0") == "0":
        torch.save(layout, run.output_dir / "layout.pt")
    return run


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=Path)
    runs = json.loads(parser.parse_args().runs.read_text())
    if int(os.environ["WORLD_SIZE"]) > 1:  # train destroys a process group that it created
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    for options in runs:
        train_and_record_layout(options)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
