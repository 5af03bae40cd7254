"""DAPO's dynamic sampling (Yu et al., 2025): replace each group whose rewards are all equal with a new prompt's.

    accelerate launch -m experiments.dapo --config grpo.yaml --epsilon_high 0.28

The `reward` metric then covers the retained groups. `dapo/first_reward` is the mean before any replacement.
"""

from dataclasses import replace

import rlkit
from rlkit import Group, Prompt, Run, Sampling

MAX_ROUNDS = 4  # bounds the resampling when every prompt is solved, or none is


def draw_replacement(run: Run, prompt: Prompt) -> Prompt:
    """The choice derives from the replaced prompt's seed, so a resumed run repeats it."""
    seed = rlkit.derive_seed(prompt.seed, "replacement")
    return replace(run.train_prompts[seed % len(run.train_prompts)], seed=seed)


def dynamic_sampling(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
    groups = rlkit.sample_and_score(run, prompts, sampling)
    if run.evaluating:
        return groups
    for group in groups:
        for sample in group.samples:
            run.log_metric("dapo/first_reward", sample.reward)
    for _ in range(MAX_ROUNDS):
        replacements = [draw_replacement(run, group.prompt) for group in groups if rlkit.has_constant_reward(group)]
        if not replacements:
            break
        groups = [group for group in groups if not rlkit.has_constant_reward(group)]
        groups += rlkit.sample_and_score(run, replacements, sampling)
    return groups


if __name__ == "__main__":
    rlkit.main(rollout=dynamic_sampling)
