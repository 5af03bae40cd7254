"""Config files, flags, and the errors that precede model loading."""

import importlib.util

import internals
import pytest
import transformers
from processes import REPOSITORY_ROOT, format_flags
from training import get_options, read_directory, run_training

import rlkit

CONFIG_YAML = """\
learning_rate: 1e-6

run_name: 007
eval_strategy: no
bf16: yes
system_prompt: Sé breve
stop: [no, "\\n"]
chat_template_kwargs: {enable_thinking: false}
report_to: null
seed: 1"""


def test_yaml_values_follow_the_option_types_and_flags_override_them(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG_YAML, encoding="utf-8-sig", newline="\r\n")
    config = rlkit.parse_args(["--config", str(path), "--seed=2", "--top-k", "3", "--log_completions"])
    expected = rlkit.Config(
        learning_rate=1e-6,
        run_name="007",
        bf16=True,
        system_prompt="Sé breve",
        stop=["no", "\n"],
        chat_template_kwargs={"enable_thinking": False},
        seed=2,
        top_k=3,
        log_completions=True,
    )
    assert config.model_dump() == expected.model_dump()


@pytest.mark.parametrize("filename", sorted(path.name for path in (REPOSITORY_ROOT / "configs").glob("*.yaml")))
def test_bundled_config_is_found_by_filename_and_its_reward_imports(monkeypatch, filename):
    monkeypatch.chdir(REPOSITORY_ROOT)
    config = rlkit.parse_args(["--config", filename])
    (reward_reference,) = config.reward_funcs
    assert internals.load_reward_functions(config).keys() == {reward_reference.rpartition(":")[2]}


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"learning_rat": 1}, "Unknown option 'learning_rat'. Did you mean 'learning_rate'?"),
        ({"temperature": "warm"}, "Invalid value 'warm' for temperature"),
        ({"loss_type": "ipo"}, "grpo has no loss_type ipo"),
        ({"algorithm": "online_dpo", "beta": 0}, "requires beta > 0"),
        ({"lora_r": 4}, "lora_r requires use_peft"),
        ({"config": "missing.yaml"}, "missing.yaml is neither in the working directory nor in configs/"),
        ({"dataset_name": "missing.jsonl"}, "missing.jsonl does not exist"),
        (
            {"dataset_prompt_column": "question"},
            "Row 1 of the training data (tasks:create_rows) has no column 'question'",
        ),
        ({"reward_funcs": "[]"}, "There is no reward"),
        ({"reward_funcs": "missing.py:score"}, "missing.py does not exist"),
        (
            {"reward_funcs": "tasks:score_evn_tokens"},
            "no function 'score_evn_tokens'. Did you mean 'score_even_tokens'?",
        ),
        ({"reward_funcs": "experiments.arithmetic:correct"}, "no column 'answer', which reward correct requires"),
        ({"reward_weights": "[1, 2]"}, "2 values for 1 rewards"),
        ({"model_name_or_path": "./missing"}, "model directory ./missing does not exist"),
        ({"max_completion_length": 2000}, "leave no room for max_completion_length 2000"),
        ({"dataset_name": "tasks:create_image_rows"}, "it has an image, and the model accepts only text"),
        ({"output_dir": "."}, "contains another run or other files"),
        ({"resume_from_checkpoint": "checkpoint-9"}, "Cannot resume from checkpoint-9"),
        ({"use_vllm": False, "vllm_structured_outputs_regex": "a"}, "requires vLLM"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_invalid_option_exits_with_a_short_error_before_weights_load(
    model_directory, tmp_path, monkeypatch, capsys, overrides, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("user data")
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("loaded weights"))
    monkeypatch.setattr("sys.argv", ["rlkit", *format_flags(get_options(model_directory, "run", **overrides))])
    with pytest.raises(SystemExit) as exit_info:
        rlkit.main()
    assert message in exit_info.value.code
    assert len(exit_info.value.code) < 300
    assert "Traceback" not in capsys.readouterr().err
    assert read_directory(tmp_path) == {tmp_path / "notes.txt": b"user data"}


def test_missing_vllm_error_gives_the_python_versions_and_the_install_command(model_directory, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *args: None if name == "vllm" else find_spec(name, *args)
    )
    with pytest.raises(rlkit.RunError, match=r"requires Python 3\.12 to 3\.14.*pip install .*\[vllm\]"):
        run_training(model_directory, tmp_path, use_vllm=True)


def test_options_reference_has_every_option_and_its_description():
    lines = (REPOSITORY_ROOT / "docs/options.md").read_text().splitlines()
    table_rows = {line.split("`")[1]: line for line in lines if "| `" in line}
    fields = rlkit.Config.model_fields
    assert table_rows.keys() == fields.keys()
    assert [name for name, field in fields.items() if field.description not in table_rows[name]] == []
