# The quick start: a few minutes on a laptop's CPU.
# The model can already add. It learns to answer briefly and then stop.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: experiments/arithmetic.py:sums
reward_funcs: experiments/arithmetic.py:correct
system_prompt: Be brief.

prompts_per_step: 2
num_generations: 8
max_completion_length: 12
learning_rate: 1e-5
max_steps: 30

eval_strategy: steps
eval_steps: 10
num_generations_eval: 4
log_completions: true
