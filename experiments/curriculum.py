"""A curriculum that prefers prompts which the model sometimes passes and sometimes fails.

    accelerate launch -m experiments.curriculum --config gsm8k.yaml --pass_reward 1

A prompt with running pass rate p is drawn with weight p * (1 - p), the variance of its outcome. The rates are in
`run.state`, so checkpoints include them. Each prompt has its own key there, because rlkit merges the ranks' changes by
key. If two ranks draw the same prompt in one step, the lower rank's update is kept.
"""

import random
import statistics
from dataclasses import replace

import pydantic

import rlkit
from rlkit import Group, Prompt, Run, Sampling

INITIAL_PASS_RATE = 0.5  # gives unseen prompts the maximum weight


class CurriculumConfig(rlkit.Config):
    pass_reward: float = pydantic.Field(1.0, description="A sample passes if its reward is at least this.")
    pass_rate_decay: float = pydantic.Field(0.3, ge=0, lt=1, description="Weight of the old rate in an update.")
    min_prompt_weight: float = pydantic.Field(0.01, gt=0, description="Lets mastered and failed prompts recur.")


def get_pass_rate(run: Run, prompt: Prompt) -> float:
    return run.state.get(f"pass_rate/{prompt.index}", INITIAL_PASS_RATE)


def sample_with_curriculum(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
    """Replace each of `prompts` by a weighted draw. Only their seeds are used, so a resumed run draws the same."""
    if run.evaluating:
        return rlkit.sample_and_score(run, prompts, sampling)
    config = run.config
    assert isinstance(config, CurriculumConfig)

    pass_rates = [get_pass_rate(run, prompt) for prompt in run.train_prompts]
    weights = [max(rate * (1 - rate), config.min_prompt_weight) for rate in pass_rates]
    rng = random.Random(rlkit.derive_seed(prompts[0].seed, "curriculum"))
    draws = rng.choices(run.train_prompts, weights, k=len(prompts))
    prompts = [replace(draw, seed=prompt.seed) for draw, prompt in zip(draws, prompts, strict=True)]
    groups = rlkit.sample_and_score(run, prompts, sampling)

    for group in groups:
        if rewards := [sample.reward for sample in group.samples if sample.reward is not None]:
            observed_rate = statistics.fmean(reward >= config.pass_reward for reward in rewards)
            difference = get_pass_rate(run, group.prompt) - observed_rate
            run.state[f"pass_rate/{group.prompt.index}"] = observed_rate + config.pass_rate_decay * difference
            run.log_metric("curriculum/pass_rate", observed_rate)
    return groups


if __name__ == "__main__":
    rlkit.main(config_class=CurriculumConfig, rollout=sample_with_curriculum)
