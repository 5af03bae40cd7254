"""CISPO (MiniMax-M1, 2025): clip the importance weight and not the update, so that every token keeps a gradient.

    accelerate launch -m experiments.cispo --config grpo.yaml --num_iterations 2 --epsilon_high 4

With one update per step the ratio is 1, and the gradient equals GRPO's.
"""

from torch import Tensor

import rlkit


def cispo_loss(lp: Tensor, pack: rlkit.Pack, config: rlkit.Config) -> tuple[Tensor, dict[str, Tensor]]:
    if config.beta:
        raise rlkit.RunError("CISPO has no KL term. Set beta: 0.")
    ratio = (lp.detach() - pack.lp_old).exp()  # (N,)
    max_ratio = 1 + (config.epsilon_high or config.epsilon)
    token_loss = -pack.correction * ratio.clamp(max=max_ratio) * pack.advantage[pack.owner] * lp  # (N,)
    return pack.per_sample(token_loss), {"cispo_clip_ratio": ratio > max_ratio}


# Samples with advantage 0 have no gradient, so they can skip the forward pass.
cispo_loss.needs_advantage = True  # type: ignore[attr-defined]

if __name__ == "__main__":
    rlkit.main(loss=cispo_loss)
