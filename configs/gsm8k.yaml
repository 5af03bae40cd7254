# Qwen3-1.7B on grade-school math, on one GPU. Needs the vllm and experiments extras.
# GSM8K: Cobbe et al., 2021, MIT license.
model_name_or_path: Qwen/Qwen3-1.7B
dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
reward_funcs: experiments/maths.py:correct
system_prompt: Reason step by step, and put the final answer in \boxed{}.
chat_template_kwargs: {enable_thinking: false}

prompts_per_step: 32
num_generations: 8
max_completion_length: 512
learning_rate: 1e-6
warmup_steps: 10
num_train_epochs: 1

eval_strategy: steps
eval_steps: 50
log_completions: true
