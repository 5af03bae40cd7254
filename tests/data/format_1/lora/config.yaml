algorithm: grpo
model_name_or_path: model
trust_remote_code: false
reward_funcs:
- tasks:score_even_tokens
reward_model_name_or_path:
reward_weights:
dataset_name: train.jsonl
dataset_config:
dataset_train_split: train
dataset_test_split: test
eval_dataset_name: test.jsonl
dataset_prompt_column: prompt
system_prompt: w1
chat_template_kwargs: {}
prompts_per_step: 3
num_generations: 4
micro_batch_tokens:
per_device_train_batch_size:
gradient_accumulation_steps:
per_device_eval_batch_size:
max_completion_length: 10
temperature: 1.0
top_p: 1.0
top_k: 0
min_p: 0.0
repetition_penalty: 1.0
stop: []
vllm_structured_outputs_regex:
loss_type: dapo
beta: 0.1
epsilon: 0.2
epsilon_high:
scale_rewards: group
num_iterations: 1
importance_sampling_level: token
mask_truncated_completions: false
missing_eos_penalty:
use_vllm:
vllm_mode: colocate
vllm_enable_sleep_mode:
vllm_gpu_memory_utilization:
vllm_max_model_length:
vllm_tensor_parallel_size: 1
vllm_engine_kwargs: {}
vllm_server_base_url:
vllm_server_host: 127.0.0.1
vllm_server_port: 8000
vllm_server_timeout: 300.0
stall_timeout: 600.0
max_staleness: 0
max_logp_difference:
learning_rate: 0.01
lr_scheduler_type: constant
warmup_steps: 0
weight_decay: 0.0
max_grad_norm: 1.0
max_steps: 2
num_train_epochs: 1.0
bf16:
gradient_checkpointing:
use_peft: true
lora_r: 2
lora_alpha: 32
lora_target_modules: []
seed: 42
run_name:
report_to:
logging_steps: 10
log_completions: true
eval_strategy: steps
eval_steps: 2
num_generations_eval: 1
save_strategy: steps
save_steps:
save_total_limit: 2
