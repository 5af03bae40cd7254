r"""On-policy distillation: the student samples, and minimizes the per-token reverse KL to a frozen teacher.

    python -m experiments.distillation --model_name_or_path Qwen/Qwen3-0.6B --teacher_model_name_or_path Qwen/Qwen3-4B \
        --dataset_name openai/gsm8k --dataset_config main --dataset_prompt_column question --prompts_per_step 64

The teacher must have the student's vocabulary, and `temperature` applies to both. Reward functions are optional, and
are only logged. `teacher_kl` is the mean log-ratio of the sampled tokens, an unbiased estimate of the reverse KL.
"""

from typing import Literal, Self

import pydantic
import torch
from torch import Tensor

import rlkit


class DistillationConfig(rlkit.Config):
    teacher_model_name_or_path: str = pydantic.Field(description="Hub id or directory of the teacher.")
    num_generations: pydantic.PositiveInt = pydantic.Field(1, description="Samples per prompt.")
    algorithm: Literal["grpo"] = pydantic.Field("grpo", description="Distillation uses GRPO's sample weighting.")

    @pydantic.model_validator(mode="after")
    def _add_teacher(self) -> Self:
        if self.beta or self.importance_sampling_level != "token":
            raise ValueError("distillation requires beta: 0 and importance_sampling_level: token")
        self.frozen_models = self.frozen_models | {"teacher": self.teacher_model_name_or_path}
        return self


def distillation_loss(lp: Tensor, pack: rlkit.Pack, config: rlkit.Config) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped policy gradient, in which each token's advantage is its negative log-ratio to the teacher."""
    advantage = pack.lp_frozen["teacher"] - pack.lp_old  # (N,)
    ratio = (lp - pack.lp_old).exp()  # (N,)
    clipped_ratio = ratio.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
    token_loss = -pack.correction * torch.minimum(ratio * advantage, clipped_ratio * advantage)  # (N,)
    return pack.per_sample(token_loss), {"teacher_kl": -advantage}


distillation_loss.needs_reward = False  # type: ignore[attr-defined]

if __name__ == "__main__":
    rlkit.main(config_class=DistillationConfig, loss=distillation_loss)
