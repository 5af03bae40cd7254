r"""Multi-turn tool use without a chat template: the model writes <calc>12 * 34</calc>, reads the result and continues.

    accelerate launch -m experiments.tool_use --config gsm8k.yaml \
        --system_prompt 'Work out sums by writing <calc>2 * 3</calc>. Put the final answer in \boxed{}.'

The episode loop is in environments.py. Each turn may use a quarter of max_completion_length.
"""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import replace

import rlkit
from experiments.environments import Episode, create_episodes, create_group, run_episodes
from rlkit import Group, Prompt, Run, Sample, Sampling

OPEN_TAG = "<calc>"
CLOSE_TAG = "</calc>"
MAX_EXPRESSION_LENGTH = 200  # bounds the recursion depth
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def evaluate_node(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            return float(value)
        case ast.UnaryOp(operation, operand):
            return OPERATORS[type(operation)](evaluate_node(operand))
        case ast.BinOp(left, operation, right):
            return OPERATORS[type(operation)](evaluate_node(left), evaluate_node(right))
    raise ValueError(f"{type(node).__name__} is not arithmetic.")


def evaluate_expression(expression: str) -> str:
    """Support numbers, + - * / and parentheses. The model's text is parsed and never executed."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        return "error"
    try:
        return f"{evaluate_node(ast.parse(expression.strip(), mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError, KeyError):
        return "error"


def sample_with_calculator(run: Run, prompts: list[Prompt], sampling: Sampling) -> list[Group]:
    tokenizer = rlkit.get_tokenizer(run.processor)

    async def respond(episode: Episode, turn: Sample) -> list[int] | None:
        call = re.match(f".*{OPEN_TAG}(.*?){CLOSE_TAG}", tokenizer.decode(turn.ids), re.DOTALL)
        return tokenizer.encode(f" = {evaluate_expression(call[1])}\n", add_special_tokens=False) if call else None

    sampling = replace(sampling, stop=[*sampling.stop, CLOSE_TAG])
    episodes_by_prompt = [create_episodes(prompt, sampling.n) for prompt in prompts]
    episodes = [episode for group_episodes in episodes_by_prompt for episode in group_episodes]
    run_episodes(run, episodes, sampling, respond, max_turn_tokens=max(1, sampling.max_tokens // 4))
    return rlkit.score(run, list(map(create_group, prompts, episodes_by_prompt)))


if __name__ == "__main__":
    rlkit.main(rollout=sample_with_calculator)
