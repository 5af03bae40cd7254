"""TRL's side of the benchmark. GRPO requires TRL 1.21, and Online DPO 1.20."""

import inspect
import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import datasets
import torch
import transformers
import trl

import rlkit
from rlkit import Row


def get_trl_options(config: rlkit.Config, micro_batch: int, preset: str) -> Row:
    """`default` is TRL's own settings, `tuned` its fastest with fp32 weights, and `tuned-bf16` the same in bf16."""
    has_gpu = torch.cuda.is_available()
    options = config.model_dump(include={"output_dir", "learning_rate", "max_steps", "beta", "temperature", "top_k"})
    options |= {"per_device_train_batch_size": micro_batch, "lr_scheduler_type": "constant"}
    options |= {"use_vllm": has_gpu, "vllm_mode": "colocate", "bf16": has_gpu, "use_cpu": not has_gpu}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    dtype = "bfloat16" if has_gpu and preset == "tuned-bf16" else "float32"
    options["model_init_kwargs"] = {"dtype": dtype, "use_kernels": False}
    if preset != "default":
        options |= {"gradient_checkpointing": False, "use_liger_kernel": has_gpu}
        if has_gpu:
            options["generation_kwargs"] = {"detokenize": False}
    prompt_count = rlkit.get_prompts_per_step(config)
    if config.algorithm == "online_dpo":  # here a micro-batch counts prompts
        options |= {"gradient_accumulation_steps": prompt_count // micro_batch, "vllm_gpu_memory_utilization": 0.12}
        return options | {"max_new_tokens": config.max_completion_length, "max_length": config.vllm_max_model_length}
    options |= config.model_dump(include={"num_generations", "max_completion_length", "vllm_max_model_length"})
    options["gradient_accumulation_steps"] = prompt_count * config.num_generations // micro_batch
    if has_gpu and preset != "default":
        options["pad_to_multiple_of"] = 32
    return options


def load_dataset(config: rlkit.Config) -> datasets.Dataset:
    split = rlkit.read_split("training", str(config.dataset_name), "train", config)
    dataset = datasets.Dataset.from_list(rlkit.validate_rows(split.rows, split.label, config, {}))
    return dataset.cast_column("image", datasets.Image()) if "image" in dataset.features else dataset


def measure_steps(
    options: Row,
    warm_up: int,
    turn_count: int,
    micro_batch: int = 8,
    preset: str = "tuned-bf16",
    vllm_engine_kwargs: Row | None = None,
    **overrides: Any,
) -> Row:
    config = rlkit.Config(**options)
    reward_function = rlkit.import_function(config.reward_funcs[0])
    _, processor = rlkit.load_config_and_processor(options["model_name_or_path"], False)
    eos_id = rlkit.get_tokenizer(processor).eos_token_id
    end_times: list[float] = []
    generation_times: list[float] = []
    lengths: list[int] = []

    def score_completions(completion_ids: list[list[int]], **columns: Any) -> Any:
        if config.algorithm == "online_dpo":  # its ids are padded
            completion_ids = [ids[: ids.index(eos_id) + 1] if eos_id in ids else ids for ids in completion_ids]
        if len(end_times) >= warm_up:
            lengths.extend(map(len, completion_ids))
        finish_reasons = ["stop" if ids[-1] == eos_id else "length" for ids in completion_ids]
        return reward_function(completion_ids=completion_ids, finish_reasons=finish_reasons, **columns)

    async def score_asynchronously(**columns: Any) -> Any:
        return await score_completions(**columns)

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            end_times.append(time.time())

    def generate_and_time(*arguments: Any, **keywords: Any) -> Any:
        start_time = time.perf_counter()
        result = generate(*arguments, **keywords)
        if len(end_times) >= warm_up:
            generation_times.append(time.perf_counter() - start_time)
        return result

    if vllm_engine_kwargs:  # TRL has no such option
        from trl.generation import vllm_generation

        vllm_generation.LLM = partial(vllm_generation.LLM, **vllm_engine_kwargs)
    trl_options = get_trl_options(config, micro_batch, preset) | overrides
    arguments = {"train_dataset": load_dataset(config), "processing_class": processor, "callbacks": [StepTimer()]}
    arguments["reward_funcs"] = (
        score_asynchronously if inspect.iscoroutinefunction(reward_function) else score_completions
    )
    with ExitStack() as cleanup:
        if turn_count > 1:
            from experiments.bench import environment

            arguments |= environment.get_trl_arguments(processor, cleanup)
            trl_options["max_tool_calling_iterations"] = turn_count - 1
        trainer = create_trainer(config, trl_options, arguments)
        sampler = getattr(trainer, "vllm_generation", trainer).llm if trl_options["use_vllm"] else trainer.model
        generate = sampler.generate
        sampler.generate = generate_and_time
        trainer.train()
    return {
        "end_times": end_times,
        "generate_s": sum(generation_times) / (len(end_times) - warm_up),
        "mean_length": statistics.mean(lengths),
        "trl": trl.__version__,
    }


def create_trainer(config: rlkit.Config, options: Row, arguments: Row) -> Any:
    if config.algorithm == "grpo":
        return trl.GRPOTrainer(config.model_name_or_path, args=trl.GRPOConfig(**options), **arguments)
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    return OnlineDPOTrainer(config.model_name_or_path, args=OnlineDPOConfig(**options), **arguments)
