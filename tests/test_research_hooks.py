"""run.state, Config subclasses, prompt order, runs without groups or rewards, and per-sample data."""

import sys
import threading
from dataclasses import replace

import pydantic
import pytest
from processes import format_flags
from reference import get_samples
from tasks import create_rows
from training import get_options, read_completions, run_training

import rlkit


class BonusConfig(rlkit.Config):
    bonus_scale: float = pydantic.Field(1.0, description="Multiplies the bonus.", ge=0)
    bonus_words: list[str] = []


def count_steps_in_state(run, prompts, sampling):
    run.state.setdefault("steps", []).append(run.step)
    return rlkit.sample_and_score(run, prompts, sampling)


def test_state_is_restored_on_resume(model_directory, tmp_path):
    arguments = {"rollout": count_steps_in_state}
    run_training(model_directory, tmp_path, arguments, save_strategy="steps")
    run = run_training(model_directory, tmp_path, arguments, max_steps=3, resume_from_checkpoint=True)
    assert run.state == {"steps": [0, 1, 2]}


def test_state_changes_of_failed_step_are_not_saved(model_directory, tmp_path):
    def fail_in_second_step(run, prompts, sampling):
        groups = count_steps_in_state(run, prompts, sampling)
        if run.step == 1:
            raise ConnectionError
        return groups

    with pytest.raises(ConnectionError):
        run_training(model_directory, tmp_path, {"rollout": fail_in_second_step}, save_strategy="steps")
    run = run_training(model_directory, tmp_path, {"rollout": count_steps_in_state}, resume_from_checkpoint=True)
    assert run.state == {"steps": [0, 1]}


@pytest.mark.parametrize("value", [{1: 2}, (1, 2), {1}, float("nan")], ids=["int_key", "tuple", "set", "nan"])
def test_state_that_json_would_change_is_refused(model_directory, tmp_path, value):
    def store_value(run, prompts, sampling):
        run.state["value"] = value
        return rlkit.sample_and_score(run, prompts, sampling)

    with pytest.raises(rlkit.RunError, match="run.state"):
        run_training(model_directory, tmp_path, {"rollout": store_value})


def test_config_subclass_fields_are_flags_and_yaml_keys(model_directory, tmp_path, monkeypatch):
    configs = []

    def record_config(run, prompts, sampling):
        configs.append(run.config)
        return rlkit.sample_and_score(run, prompts, sampling)

    (tmp_path / "bonus.yaml").write_text("bonus_scale: 2.5")
    options = get_options(model_directory, tmp_path / "run", max_steps=1, config=str(tmp_path / "bonus.yaml"))
    monkeypatch.setattr(sys, "argv", ["bonus", *format_flags(options), "--bonus-words", "w1", "w2"])
    rlkit.main(config_class=BonusConfig, rollout=record_config)
    saved_config = rlkit.parse_args(["--config", str(tmp_path / "run/config.yaml")], BonusConfig)
    for config in (configs[0], saved_config):
        assert config.bonus_scale == 2.5
        assert config.bonus_words == ["w1", "w2"]


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--help"], "Multiplies the bonus. [1.0]"),
        (["--bonus_scael", "1"], "bonus_scale"),
        (["--bonus_scale", "-1"], "greater than or equal to 0"),
    ],
)
def test_config_subclass_fields_appear_in_help_and_errors(monkeypatch, capsys, flags, expected):
    monkeypatch.setattr(sys, "argv", ["bonus", *flags])
    with pytest.raises(SystemExit) as exit_info:
        rlkit.main(config_class=BonusConfig)
    assert expected in " ".join(f"{capsys.readouterr().out} {exit_info.value}".split())


@pytest.mark.parametrize("shuffle_dataset", [False, True])
def test_prompt_index_follows_shuffle_dataset(model_directory, tmp_path, shuffle_dataset):
    seen_prompts = []

    def record_prompts(run, prompts, sampling):
        seen_prompts.extend(prompts)
        return rlkit.sample_and_score(run, prompts, sampling)

    options = {"shuffle_dataset": shuffle_dataset, "prompts_per_step": 12, "max_completion_length": 1}
    run_training(model_directory, tmp_path, {"rollout": record_prompts}, **options)
    indices = [prompt.index for prompt in seen_prompts]
    assert (indices == [*range(12)] * 2) != shuffle_dataset
    assert [prompt.row for prompt in seen_prompts] == [create_rows()[index] for index in indices]


def test_one_generation_trains_with_custom_advantage(model_directory, tmp_path):
    arguments = {"advantage": lambda rewards, config: rewards - rewards.mean()}
    run = run_training(model_directory, tmp_path, arguments, num_generations=1, prompts_per_step=8)
    assert len(read_completions(tmp_path)) == 16
    assert all(metrics["grad_norm"] > 0 for metrics in run.history)


def test_one_generation_with_custom_advantage_gives_no_zero_advantage_warning(model_directory, tmp_path, capsys):
    arguments = {"advantage": lambda rewards, config: rewards - rewards.mean()}
    run_training(model_directory, tmp_path, arguments, num_generations=1, prompts_per_step=8)
    assert "All advantages were 0" not in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [{}, {"rollout": count_steps_in_state}], ids=["default", "custom_rollout"])
def test_one_generation_with_group_advantages_is_refused(model_directory, tmp_path, arguments):
    with pytest.raises(rlkit.RunError, match="num_generations: 1"):
        run_training(model_directory, tmp_path, arguments, num_generations=1)


def test_rollout_that_sets_rewards_needs_no_reward_function(model_directory, tmp_path):
    def set_rewards(run, prompts, sampling):
        groups = rlkit.generate(run, prompts, sampling)
        for sample in get_samples(groups):
            sample.reward = sample.ids[0]
        return groups

    run = run_training(model_directory, tmp_path, {"rollout": set_rewards}, reward_funcs=[], max_steps=1)
    assert run.history[0]["grad_norm"] > 0
    assert all(record["reward"] == record["completion_ids"][0] for record in read_completions(tmp_path))


def test_rollout_without_any_reward_is_refused(model_directory, tmp_path):
    with pytest.raises(rlkit.RunError, match="needs_reward = False"):
        run_training(model_directory, tmp_path, {"rollout": rlkit.generate}, reward_funcs=[])


def test_loss_without_rewards_trains_and_gives_no_zero_advantage_warning(model_directory, tmp_path, capsys):
    def compute_likelihood_loss(lp, pack, config):
        return -pack.per_sample(lp), {}

    compute_likelihood_loss.needs_reward = False
    run = run_training(model_directory, tmp_path, {"loss": compute_likelihood_loss}, reward_funcs=[], num_generations=1)
    assert run.history[0]["grad_norm"] > 0
    assert "All advantages were 0" not in capsys.readouterr().err


def test_completion_and_extras_reach_reward_functions_and_log(model_directory, tmp_path):
    lock = threading.Lock()  # neither picklable nor serializable
    messages = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}]

    def annotate_samples(run, prompts, sampling):
        groups = rlkit.generate(run, prompts, sampling)
        for index, sample in enumerate(get_samples(groups)):
            sample.completion = messages
            sample.extras = {"turn_count": index, "lock": lock}
            sample.mask = [position == 0 for position in range(len(sample.ids))]
            run.log_metric("sample_index", index)
        return rlkit.score(run, groups)

    def score_turns(completions, turn_count, **columns):
        assert completions == [messages] * 12
        assert columns["lock"] == [lock] * 12
        return turn_count

    arguments = {"rollout": annotate_samples, "reward_funcs": score_turns}
    run = run_training(model_directory, tmp_path, arguments, max_steps=1)
    records = read_completions(tmp_path)
    assert [record["completion"] for record in records] == [messages] * 12
    assert [record["extras"]["turn_count"] for record in records] == list(range(12))
    assert [record["reward"] for record in records] == list(range(12))
    assert run.history[0]["completions/mean_length"] == 1
    assert run.history[0]["sample_index"] == 5.5


def test_reward_parameter_that_no_column_or_extra_provides_is_refused(model_directory, tmp_path):
    arguments = {"rollout": count_steps_in_state, "reward_funcs": lambda turn_count: turn_count}
    with pytest.raises(rlkit.RunError, match="turn_count"):
        run_training(model_directory, tmp_path, arguments)


def test_derived_seeds_select_distinct_reproducible_samples(model_directory, tmp_path):
    def repeat_first_prompt(run, prompts, sampling):
        prompts = [replace(prompts[0], seed=rlkit.derive_seed(prompts[0].seed, tag)) for tag in ("a", "b", "a")]
        return rlkit.sample_and_score(run, prompts, sampling)

    run_training(model_directory, tmp_path, {"rollout": repeat_first_prompt}, max_steps=1)
    ids = [record["completion_ids"] for record in read_completions(tmp_path)]
    assert ids[:4] == ids[8:]
    assert ids[:4] != ids[4:8]
