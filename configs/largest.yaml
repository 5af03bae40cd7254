# SmolLM2-135M learns to find the largest of four numbers, in a few minutes on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: experiments/largest.py:create_rows
reward_funcs: experiments/largest.py:score_first_number
system_prompt: Be brief.

prompts_per_step: 4
num_generations: 8
max_completion_length: 6
learning_rate: 1e-5
max_steps: 30

eval_strategy: steps
eval_steps: 10
eval_temperature: 0
