"""Public TRL recipes run, and each TRL option is implemented, ignored or refused with an alternative."""

import json
import re

import huggingface_hub.constants
import pydantic
import pytest
import torch
import transformers
from processes import PythonProcess, find_free_port, format_flags
from tasks import create_rows
from tiny_models import CHAT_TEMPLATE, IMAGE_ID, VOCABULARY, load_model, write_model
from training import compute_relative_error, get_options, load_saved_weights, read_directory, read_jsonl, run_training

import rlkit

# The keys of open-r1's R1-Distill recipe, except the model, the data, the output directory and REFUSED_YAML.
R1_DISTILL_YAML = """
attn_implementation: flash_attention_2
bf16: true
chat_template: "w40{% for message in messages %} {{ message['content'] }}{% endfor %}"
dataset_prompt_column: problem
do_eval: false
gradient_accumulation_steps: 2
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}
learning_rate: 1.0e-03
log_completions: true
log_level: info
logging_first_step: true
logging_steps: 1
logging_strategy: steps
lr_scheduler_kwargs: {min_lr_rate: 0.1}
lr_scheduler_type: cosine_with_min_lr
max_completion_length: 4
max_steps: -1
model_revision: main
num_generations: 2
num_train_epochs: 1
overwrite_output_dir: true
per_device_eval_batch_size: 4
per_device_train_batch_size: 4
report_to: [wandb]
reward_funcs: ["tasks:score_even_tokens", "tasks:score_even_tokens"]
reward_weights: [1.0, 1.0]
save_strategy: epoch
save_total_limit: 1
seed: 42
system_prompt: w41
temperature: 0.7
torch_dtype: bfloat16
use_vllm: true
warmup_ratio: 0.1
"""
REFUSED_YAML = """
hub_model_id: recipe
hub_strategy: every_save
max_prompt_length: 512
push_to_hub: true
"""
SHARED_EXAMPLE_FLAGS = """
--learning_rate 1e-5 --max_completion_length 4 --use_peft --lora_target_modules q_proj v_proj --log_completions
--reward_funcs tasks:score_even_tokens --max_steps 1
"""
GSPO_FLAGS = """
--torch_dtype bfloat16 --beta 0.0 --loss_type grpo --importance_sampling_level sequence --epsilon 3e-4
--epsilon_high 4e-4 --num_generations 8 --per_device_train_batch_size 8 --gradient_accumulation_steps 2
--steps_per_generation 8 --dataset_name tasks:create_rows
"""
VISION_FLAGS = """
--dtype bfloat16 --gradient_checkpointing --use_vllm --vllm_mode colocate --num_generations 2
--per_device_train_batch_size 1 --gradient_accumulation_steps 2 --dataset_name tasks:create_image_rows
"""
CLIPPING_WARNING = "importance_sampling_level have no effect"


def parse_recipe(text, directory, *flags):
    (directory / "recipe.yaml").write_text(text)
    return rlkit.parse_args(["--config", str(directory / "recipe.yaml"), *flags])


def train_example(flags, model_directory, output_directory):
    paths = format_flags({"model_name_or_path": model_directory, "output_dir": str(output_directory)})
    return rlkit.train(rlkit.parse_args([*SHARED_EXAMPLE_FLAGS.split(), *flags.split(), *paths]))


def test_r1_distill_recipe_refuses_only_hub_uploads_and_max_prompt_length(tmp_path):
    with pytest.raises(rlkit.RunError) as error:
        parse_recipe(R1_DISTILL_YAML + REFUSED_YAML, tmp_path)
    assert re.findall(r"TRL's (\w+) is not supported\. Use", str(error.value)) == re.findall(r"(\w+):", REFUSED_YAML)
    config = parse_recipe(R1_DISTILL_YAML, tmp_path)
    assert config.report_to == "wandb"
    assert config.use_vllm


def test_r1_distill_recipe_trains(model_directory, tmp_path, capsys):
    options = {"model_name_or_path": model_directory, "output_dir": str(tmp_path / "run")}
    flags = format_flags(options | {"use_vllm": False, "report_to": "none"})
    rows = [{"problem": row["prompt"]} for row in create_rows()]
    run = rlkit.train(parse_recipe(R1_DISTILL_YAML, tmp_path, *flags), train_dataset=rows)
    assert [metrics["learning_rate"] for metrics in run.history] == pytest.approx([1e-3, 1e-3, 0.55e-3])
    assert run.train_prompts[0].ids[:2] == [VOCABULARY.index("w40"), VOCABULARY.index("w41")]
    (ignored_keys,) = re.findall(r"no effect in rlkit: (.*)\.", capsys.readouterr().err)
    assert ignored_keys.split(", ") == [
        *("attn_implementation", "do_eval", "gradient_checkpointing_kwargs", "log_level"),
        *("logging_first_step", "logging_strategy", "overwrite_output_dir"),
    ]

    original_files = read_directory(run.output_dir)
    with pytest.raises(rlkit.RunError, match="contains another run"):  # despite overwrite_output_dir
        rlkit.train(run.config, train_dataset=rows)
    assert read_directory(run.output_dir) == original_files


def test_gspo_example_takes_four_updates_per_rollout(model_directory, tmp_path, capsys):
    train_example(GSPO_FLAGS, model_directory, tmp_path)
    output = capsys.readouterr().err
    assert len(read_jsonl(tmp_path / "completions.jsonl")) == 64
    assert "4 optimizer updates" in output
    assert CLIPPING_WARNING not in output


def test_vision_example_trains(get_tiny_model, tmp_path):
    run = train_example(VISION_FLAGS + "--use_vllm false", get_tiny_model("qwen2_5_vl"), tmp_path)
    assert run.config.bf16
    assert len(read_jsonl(tmp_path / "completions.jsonl")) == 2
    assert {name.split(".")[-3] for name in load_saved_weights(tmp_path)} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("options", [{"importance_sampling_level": "sequence"}, {"epsilon_high": 0.28}])
def test_clipping_option_with_one_update_gives_a_warning(model_directory, tmp_path, capsys, options):
    run_training(model_directory, tmp_path, max_steps=0, **options)
    assert CLIPPING_WARNING in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"prompts_per_step": None, "per_device_train_batch_size": 4, "generation_batch_size": 12},
        {"prompts_per_step": None, "per_device_train_batch_size": 2, "steps_per_generation": 6}
        | {"gradient_accumulation_steps": 2},
    ],
    ids=["generation_batch_size", "steps_per_generation"],
)
def test_trl_generation_batch_equals_num_mini_batches(model_directory, tmp_path, options):
    expected = run_training(model_directory, tmp_path / "expected", max_steps=1, num_mini_batches=3)
    actual = run_training(model_directory, tmp_path / "actual", max_steps=1, **options)
    assert compute_relative_error(actual.model.state_dict(), expected.model.state_dict()) == 0


def test_mini_batch_without_a_gradient_is_accepted(model_directory, tmp_path):
    """Rows at level 0 have a constant reward, so the first mini-batch has no sample to train on."""
    options = {"reward_funcs": ["tasks:score_with_ties"], "shuffle_dataset": False, "num_mini_batches": 3}
    run = run_training(model_directory, tmp_path, max_steps=1, **options)
    assert run.history[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    "text, key, expected",
    [
        ("max_steps: -1", "max_steps", None),
        ("top_k: -1", "top_k", 0),
        ("top_k: null", "top_k", 0),
        ("scale_rewards: false", "scale_rewards", "none"),
        ("scale_rewards: true", "scale_rewards", "group"),
        ("report_to: []", "report_to", None),
        ("report_to: [none]", "report_to", "none"),
        ("activation_checkpointing: true", "gradient_checkpointing", True),
        ("dtype: float32", "bf16", False),
        ("dtype: auto", "bf16", None),
        ("dtype: float32\nbf16: true", "bf16", True),
        ("warmup_ratio: 0.03", "warmup_steps", 0.03),
        ("warmup_ratio: 0.03\nwarmup_steps: 0", "warmup_steps", 0.03),
        ("warmup_ratio: 0.0\nwarmup_steps: 10", "warmup_steps", 10),
        ("push_to_hub: false\nlora_dropout: 0.0\noptim: adamw_torch\nseed: 1", "seed", 1),
    ],
)
def test_trl_spelling_sets_the_option(tmp_path, text, key, expected):
    assert getattr(parse_recipe(text, tmp_path), key) == expected


@pytest.mark.parametrize(
    "options, message",
    [
        ({"torch_dtype": "float16"}, "auto, bfloat16 or float32"),
        ({"dtype": "bfloat16", "bf16": False}, "contradicts bf16"),
        ({"warmup_ratio": 1}, "below 1"),
        ({"warmup_ratio": 0.1, "warmup_steps": 10}, "contradicts warmup_steps"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr or min_lr_rate"),
        ({"lr_scheduler_kwargs": {"num_cycles": 2}}, "empty otherwise"),
        ({"lora_dropout": 0.05}, "lora_dropout is not supported"),
        ({"num_mini_batches": 2, "steps_per_generation": 2}, "only one of"),
        ({"num_mini_batches": 2, "algorithm": "online_dpo"}, "does not use num_mini_batches"),
        ({"num_mini_batches": 65}, "exceeds the 64 samples"),
    ],
)
def test_invalid_trl_option_is_refused(options, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        rlkit.Config(**options)


def test_refused_hub_token_is_not_printed(tmp_path):
    with pytest.raises(rlkit.RunError, match="hub_token is not supported") as error:
        parse_recipe("hub_token: example-value", tmp_path)
    assert "example-value" not in str(error.value)


@pytest.mark.parametrize(
    "scheduler_type, warmup_steps, scheduler_kwargs",
    [
        ("constant_with_warmup", 2, {}),
        ("cosine_with_min_lr", 0.3, {"min_lr": 2e-4}),
        ("linear", 0.3, {}),
    ],
)
def test_schedule_matches_transformers_after_warmup(
    model_directory, tmp_path, scheduler_type, warmup_steps, scheduler_kwargs
):
    """Unlike in transformers, warmup does not start with a step at learning rate 0."""
    options = {"lr_scheduler_type": scheduler_type, "warmup_steps": warmup_steps, "max_completion_length": 1}
    run = run_training(model_directory, tmp_path, max_steps=5, lr_scheduler_kwargs=scheduler_kwargs, **options)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    scheduler = transformers.get_scheduler(scheduler_type, optimizer, 2, 5, scheduler_kwargs)
    expected = [0.5e-3, 1e-3] + [1e-3 * scheduler.lr_lambdas[0](step) for step in range(2, 5)]
    assert [metrics["learning_rate"] for metrics in run.history] == pytest.approx(expected)


def test_chat_template_file_is_used_and_saved(model_directory, tmp_path):
    template_path = tmp_path / "template.jinja"
    template_path.write_text("w40 " + CHAT_TEMPLATE)
    options = {"chat_template": str(template_path), "system_prompt": "w1", "max_steps": 1, "save_strategy": "steps"}
    run = run_training(model_directory, tmp_path / "run", **options)
    assert run.train_prompts[0].ids[0] == VOCABULARY.index("w40")
    for directory in (run.output_dir, run.output_dir / "checkpoint-1"):
        assert transformers.AutoTokenizer.from_pretrained(directory).chat_template == template_path.read_text()


@pytest.mark.parametrize("use_peft", [False, True])
def test_model_revision_selects_the_weights(tmp_path, monkeypatch, use_peft):
    """The repository exists only in a temporary Hub cache, which is read offline."""
    repository = tmp_path / "cache/models--example--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "v2"]):
        commit = str(seed) * 40
        (repository / "refs" / revision).write_text(commit)
        revision_directory = write_model("llama", repository / "snapshots" / commit, seed=seed)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    run = run_training("example/tiny", tmp_path / "run", model_revision="v2", max_steps=1, use_peft=use_peft)
    continued = run_training(str(run.output_dir), tmp_path / "continued", max_steps=0)
    model = continued.model.unload() if use_peft else continued.model
    assert compute_relative_error(model.state_dict(), load_model(revision_directory).state_dict()) < 0.05


def test_processor_kwargs_limit_image_tokens_and_are_saved(get_tiny_model, tmp_path):
    options = {"dataset_name": "tasks:create_image_rows", "max_completion_length": 2}
    limits = {"max_pixels": 28 * 28}
    run = run_training(get_tiny_model("qwen2_5_vl"), tmp_path / "run", max_steps=1, processor_kwargs=limits, **options)
    reloaded = run_training(str(run.output_dir), tmp_path / "reloaded", max_steps=0, **options)
    for prompt in run.train_prompts + reloaded.train_prompts:
        assert prompt.ids.count(IMAGE_ID) == len(prompt.images)


@pytest.mark.parametrize(
    "architecture, key, message",
    [("qwen2_5_vl", "max_pixel", "Did you mean 'max_pixels'"), ("qwen3", "size", "'size'")],
)
def test_unused_processor_kwarg_is_refused(get_tiny_model, tmp_path, architecture, key, message):
    with pytest.raises(rlkit.RunError, match=message):
        run_training(get_tiny_model(architecture), tmp_path, processor_kwargs={key: 784})


@pytest.mark.slow
def test_processor_kwargs_disable_smolvlm_image_splitting(tmp_path):
    options = {"dataset_name": "tasks:create_image_rows", "dataset_train_split": "train[:1]", "max_steps": 0}
    run = run_training(
        "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path, processor_kwargs={"do_image_splitting": False}, **options
    )
    assert run.train_prompts[0].ids.count(run.model.config.image_token_id) == run.processor.image_seq_len


def get_deepspeed_environment(stage, **overrides):
    """The variables that `accelerate launch` sets. It cannot be used here, since it requires the deepspeed package."""
    settings = {"ZERO_STAGE": stage, "OFFLOAD_OPTIMIZER_DEVICE": "none", "OFFLOAD_PARAM_DEVICE": "none"} | overrides
    return {"ACCELERATE_USE_DEEPSPEED": "true"} | {f"ACCELERATE_DEEPSPEED_{key}": x for key, x in settings.items()}


@pytest.mark.slow
@pytest.mark.parametrize("stage, architecture", [("2", "qwen3_moe"), ("3", "qwen3_5")])
def test_deepspeed_launch_shards_and_writes_a_resumable_checkpoint(get_tiny_model, tmp_path, stage, architecture):
    model_directory = get_tiny_model(architecture)
    options = {"num_mini_batches": 2, "learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 1}
    if architecture == "qwen3_5":
        options["dataset_name"] = "tasks:create_image_rows"
    checkpoint = str(tmp_path / "sharded/checkpoint-1")
    runs = [
        get_options(model_directory, tmp_path / "sharded", **options),
        get_options(model_directory, tmp_path / "resumed", **options, resume_from_checkpoint=checkpoint),
    ]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    env = get_deepspeed_environment(stage) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}

    def start_rank(rank):
        arguments = ["tests/multi_run_trainer.py", "--runs", tmp_path / "runs.json"]
        return PythonProcess(arguments, tmp_path / f"{rank}.log", env | {"RANK": rank, "LOCAL_RANK": rank})

    with start_rank("0") as first, start_rank("1") as second:
        output = first.wait_for_exit()
        second.wait_for_exit()
    assert f"DeepSpeed ZeRO-{stage} as the equivalent FSDP2 layout" in output
    assert "Training on padded batches" not in output
    assert torch.load(tmp_path / "sharded/layout.pt")["local_fraction"] == pytest.approx(0.5, abs=0.05)
    weights = load_saved_weights(tmp_path / "sharded")
    assert compute_relative_error(load_saved_weights(tmp_path / "resumed"), weights) == 0
    run_training(model_directory, tmp_path / "single", **options)
    update_size = compute_relative_error(load_saved_weights(model_directory), weights)
    assert compute_relative_error(load_saved_weights(tmp_path / "single"), weights) < 0.02 * update_size


@pytest.mark.parametrize(
    "stage, overrides",
    [
        ("1", {}),
        ("2", {"OFFLOAD_OPTIMIZER_DEVICE": "cpu"}),
        ("3", {"OFFLOAD_PARAM_DEVICE": "nvme"}),
        ("3", {"CONFIG_FILE": "deepspeed.json"}),
    ],
)
def test_deepspeed_launch_without_an_fsdp_equivalent_is_refused(
    model_directory, tmp_path, monkeypatch, stage, overrides
):
    for key, value in get_deepspeed_environment(stage, **overrides).items():
        monkeypatch.setenv(key, value)
    with pytest.raises(rlkit.RunError, match="this DeepSpeed configuration"):
        run_training(model_directory, tmp_path)
