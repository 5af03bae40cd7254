"""The manual's examples run, its links resolve, and its table of TRL keys matches the code."""

import re
import runpy
from typing import NamedTuple

import pytest
from chat_templates import BYTE_MODEL_OVERRIDES, create_byte_tokenizer
from processes import REPOSITORY_ROOT, format_flags, start_server
from servers import wait_until_healthy
from tiny_models import write_model
from training import get_options, read_jsonl, run_training

import rlkit

PAGES = [REPOSITORY_ROOT / "README.md", REPOSITORY_ROOT / "CHANGELOG.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
MODEL_NAME = re.compile(r"HuggingFaceTB/SmolLM2-\w+-Instruct")
SERVER_URL = "http://127.0.0.1:8000"


class Example(NamedTuple):
    page_name: str
    heading: str
    source: str


def format_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def list_examples(page_name=None):
    examples = []
    for page in PAGES:
        text = page.read_text()
        for match in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            heading = re.findall(r"^#+ (.*)", text[: match.start()], re.MULTILINE)[-1]
            examples.append(Example(page.name, format_anchor(heading), match[1]))
    return [example for example in examples if page_name in (None, example.page_name)]


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Return a function that runs source code as a script in `tmp_path`, and returns its globals."""

    def run_source(source, flags=()):
        path = tmp_path / "example.py"
        path.write_text(source)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [str(path), *flags])
        return runpy.run_path(str(path), run_name="__main__")

    return run_source


def test_every_page_with_a_python_example_has_a_test():
    assert {example.page_name for example in list_examples()} == {
        "data.md",
        "environments.md",
        "hacking.md",
        "server.md",
    }


@pytest.mark.parametrize("example", list_examples("hacking.md"), ids=lambda example: example.heading)
def test_hacking_example_trains_with_a_nonzero_gradient(example, model_directory, tmp_path, run_script):
    flags = format_flags(get_options(model_directory, "runs/example", max_completion_length=6, prompts_per_step=2))
    run_script(MODEL_NAME.sub(model_directory, example.source), flags)
    (path,) = tmp_path.glob("runs/*/metrics.jsonl")
    assert max(metrics["grad_norm"] for metrics in read_jsonl(path)) > 0


def test_reward_example_scores_completions(model_directory, tmp_path):
    (example,) = list_examples("data.md")
    (tmp_path / "documented_rewards.py").write_text(example.source)
    reference = f"{tmp_path}/documented_rewards.py:score_exact_match"
    arguments = {"train_dataset": [{"prompt": "w1 w2", "answer": "w3"}]}
    options = {"reward_funcs": [reference], "system_prompt": "", "max_steps": 1}
    run = run_training(model_directory, tmp_path / "run", arguments, **options)
    assert run.history[0]["rewards/score_exact_match/unscored_fraction"] == 0
    completions = [[{"role": "assistant", "content": text}] for text in ("w3 ", "w4")]
    assert rlkit.import_function(reference)(completions, ["w3", "w3"]) == [1, 0]


def test_environment_example_trains_and_logs_its_reward(tmp_path, run_script):
    (example,) = list_examples("environments.md")
    model_directory = write_model("qwen3", tmp_path / "model", **BYTE_MODEL_OVERRIDES)
    create_byte_tokenizer("qwen3").save_pretrained(model_directory)
    options = {"reward_funcs": "[]", "max_steps": 1, "prompts_per_step": 1, "num_generations": 2}
    run_script(example.source, format_flags(get_options(model_directory, "run", **options)))
    (metrics,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert metrics["rewards/Counter/mean"] == 0


@pytest.mark.slow
def test_server_example_returns_two_samples(model_directory, tmp_path, run_script):
    (example,) = list_examples("server.md")
    assert SERVER_URL in example.source
    with start_server(model_directory, tmp_path) as server:
        wait_until_healthy(server)
        response = run_script(example.source.replace(SERVER_URL, server.url))["response"]
    assert len(response["completion_ids"]) == 2


def test_trl_key_table_matches_the_code():
    text = (REPOSITORY_ROOT / "docs/from-trl.md").read_text()
    documented_kinds = []
    for keys, kind, values, advice in re.findall(
        r"^\|(.*)\| (alias|ignored|refused) \|(.*)\|(.*)\|$", text, re.MULTILINE
    ):
        for key in re.findall(r"`(\w+)`", keys):
            documented_kinds.append((key, kind))
            accepted_values = re.findall(r"`(\w+)`", values)
            assert bool(accepted_values) == (rlkit.TRL_KEYS[key].neutral_value is not None), key
            for value in accepted_values:
                assert rlkit.Config(**{key: value}).model_dump() == rlkit.Config().model_dump()
            if kind == "alias":
                assert f"`{rlkit.TRL_KEYS[key].alternative}`" in advice
    assert sorted(documented_kinds) == sorted((key, entry.kind) for key, entry in rlkit.TRL_KEYS.items())


def test_relative_links_resolve_to_files_and_headings():
    broken_links = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor and path.exists() else []
            if not path.exists() or anchor and anchor not in map(format_anchor, headings):
                broken_links.append(f"{page.name}: {target}#{anchor}")
    assert broken_links == []
