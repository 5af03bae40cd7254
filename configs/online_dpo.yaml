# The quick start's task with Online DPO: a few minutes on a laptop's CPU.
algorithm: online_dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: experiments/arithmetic.py:sums
reward_funcs: experiments/arithmetic.py:correct
system_prompt: Be brief.

prompts_per_step: 4
num_generations: 4
max_completion_length: 12
beta: 0.1
learning_rate: 1e-5
max_steps: 30

eval_strategy: steps
eval_steps: 10
num_generations_eval: 4
log_completions: true
