# A benchmark workload with pretrained weights. GSM8K: Cobbe et al., 2021, MIT license.
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_column: question
reward_funcs: experiments/maths.py:correct
system_prompt: Reason step by step, and put the final answer in \boxed{}.

prompts_per_step: 32
num_generations: 8
max_completion_length: 512
vllm_max_model_length: 832
learning_rate: 1e-6
