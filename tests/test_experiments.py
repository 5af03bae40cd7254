"""The examples in experiments/."""

import http.server
import json
import threading

import pytest
import reference
import torch
from processes import start_mock_server
from reference import compare_gradients, iterate_advantages
from training import call_before_step, list_checkpoint_steps, read_completions, run_training

import rlkit
from experiments import cispo, dapo, judge

JUDGE_OPTIONS = {"num_generations": 2, "reward_funcs": ["experiments/judge.py:judge"]}


def test_cispo_gradient_equals_grpo_with_one_iteration(model_directory, tmp_path):
    _, _, gradient_error = compare_gradients(model_directory, tmp_path, {"loss": cispo.cispo_loss})
    assert gradient_error < 1e-4


def test_cispo_gradient_includes_clipped_tokens(model_directory, tmp_path, monkeypatch):
    def compute_cispo_loss(get_logprobs, model, old_model, reference_model, groups, config):
        token_losses = []
        for prompt, sample, advantage in iterate_advantages(groups, "group"):
            lp = get_logprobs(model, prompt, sample)
            importance_weight = (lp - get_logprobs(old_model, prompt, sample)).detach().exp().clamp(max=1.05)
            token_losses.append(-importance_weight * advantage * lp)
        return torch.cat(token_losses).mean()

    monkeypatch.setattr(reference, "compute_grpo_loss", compute_cispo_loss)
    options = {"num_iterations": 3, "epsilon_high": 0.05}
    run, _, gradient_error = compare_gradients(model_directory, tmp_path, {"loss": cispo.cispo_loss}, **options)
    assert gradient_error < 1e-4
    assert run.history[0]["cispo_clip_ratio"] > 0


def test_dapo_replaces_constant_reward_groups_in_training_only(model_directory, tmp_path):
    options = {
        "reward_funcs": ["tasks:score_with_ties"],
        "prompts_per_step": 12,
        "num_generations": 6,
        "eval_strategy": "steps",
    }
    baseline = run_training(model_directory, tmp_path / "baseline", max_steps=1, **options)
    run, updates, gradient_error = compare_gradients(
        model_directory, tmp_path / "dapo", rollout=dapo.dynamic_sampling, **options
    )
    assert gradient_error < 1e-4
    assert len(updates[0]["groups"]) == 12
    assert baseline.history[0]["frac_reward_zero_std"] >= 1 / 3
    assert run.history[0]["frac_reward_zero_std"] == 0
    assert run.history[0]["dapo/first_reward"] == baseline.history[0]["reward"]
    assert run.evaluations[0] == baseline.evaluations[0]


@pytest.mark.slow
def test_reasoning_gym_splits_are_disjoint_and_answers_are_scored(model_directory, tmp_path):
    from experiments import reasoning

    train_rows = reasoning.problems("train")
    test_rows = reasoning.problems("test")
    assert len(train_rows) > 100
    assert {row["prompt"] for row in train_rows}.isdisjoint(row["prompt"] for row in test_rows)
    entry = test_rows[0]["entry"]
    answer = int(json.loads(entry)["answer"])
    assert reasoning.solved([f"It is {answer}.", f"It is {answer + 1}.", "Who knows?"], [entry] * 3) == [1, 0, 0]
    options = {"dataset_name": "experiments/reasoning.py:problems", "reward_funcs": ["experiments/reasoning.py:solved"]}
    run = run_training(model_directory, tmp_path, **options)
    assert run.history[-1]["rewards/solved/mean"] is not None


@pytest.fixture
def judge_handler(monkeypatch):
    """Start a mock chat completions server. Tests set `get_verdict(comparison)` on the yielded handler class."""

    class JudgeHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            assert self.headers["Authorization"] == "Bearer secret"
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            comparison = json.loads(request["messages"][0]["content"].partition("\n\n")[2])
            self.send_response(200)
            self.end_headers()
            response = {"choices": [{"message": {"content": JudgeHandler.get_verdict(comparison)}}]}
            self.wfile.write(json.dumps(response).encode())

        def log_message(self, *_):
            pass

    with start_mock_server(JudgeHandler) as url:
        monkeypatch.setenv("JUDGE_URL", f"{url}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        monkeypatch.setenv("JUDGE_API_KEY", "secret")
        yield JudgeHandler


def prefer_first(comparison):
    return "A"


def prefer_longer(comparison):
    return "**A**" if len(comparison["A"]) >= len(comparison["B"]) else "<think>A?</think> B"


@pytest.mark.parametrize("get_verdict, expected", [(prefer_first, [0.5] * 5), (prefer_longer, [0, 1, 0.5, 0.5, 0.5])])
def test_judge_scores_cancel_position_bias(judge_handler, get_verdict, expected):
    judge_handler.get_verdict = get_verdict
    completions = ["x", 'x" "B": x', "xx", "y", "z"]
    assert judge.judge(["prompt"] * 5, completions, [0, 0, 0, 1, 1], lambda *_: None) == expected


def test_judge_verdicts_select_the_chosen_sample(judge_handler, model_directory, tmp_path):
    judge_handler.get_verdict = lambda comparison: "B" if comparison["A"] < comparison["B"] else "A"
    run_training(model_directory, tmp_path, algorithm="online_dpo", **JUDGE_OPTIONS)
    samples = read_completions(tmp_path)
    for first, second in zip(samples[::2], samples[1::2], strict=True):
        assert (first["advantage"] > 0) == (first["completion"] > second["completion"])


def test_judge_without_a_parsable_verdict_raises(judge_handler, model_directory, tmp_path):
    judge_handler.get_verdict = lambda comparison: "Both are fine."
    with pytest.raises(rlkit.RunError, match="never answered with A or B"):
        run_training(model_directory, tmp_path, algorithm="online_dpo", **JUDGE_OPTIONS)


@pytest.mark.slow
def test_unresponsive_judge_times_out_and_saves_a_checkpoint(judge_handler, model_directory, tmp_path):
    is_responsive = threading.Event()
    is_responsive.set()
    judge_handler.get_verdict = lambda comparison: "A" if is_responsive.wait(30) else ""
    arguments = call_before_step(1, is_responsive.clear)
    with pytest.raises(rlkit.RunError, match="No progress .* reward function judge"):
        run_training(model_directory, tmp_path, arguments, stall_timeout=2, **JUDGE_OPTIONS)
    is_responsive.set()
    assert list_checkpoint_steps(tmp_path) == [1]


@pytest.mark.slow
def test_plot_shows_the_mean_and_range_over_seeds(model_directory, tmp_path):
    from experiments import plot

    runs = [run_training(model_directory, tmp_path / f"seed{seed}", seed=seed) for seed in (1, 2)]
    run_training(model_directory, tmp_path / "cispo", {"loss": cispo.cispo_loss}, run_name=r"$\cold$")
    figure = plot.plot([tmp_path / "seed1", tmp_path / "seed2", tmp_path / "cispo"], ["reward"])
    figure.savefig(tmp_path / "curve.png")
    (axes,) = figure.axes
    rewards = torch.tensor([[metrics["reward"] for metrics in run.history] for run in runs])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["seed1 (2 seeds)", r"\$\cold\$"]
    assert list(axes.lines[0].get_ydata()) == pytest.approx(rewards.mean(0).tolist())
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((rewards.min().item(), rewards.max().item()))


@pytest.mark.slow
def test_plot_skips_runs_without_the_metric_and_rejects_an_unknown_metric(model_directory, tmp_path):
    from experiments import plot

    directories = [tmp_path / "not_evaluated", tmp_path / "evaluated"]
    run_training(model_directory, directories[0], run_name="not_evaluated")
    run_training(model_directory, directories[1], eval_strategy="steps")
    assert len(plot.plot(directories, ["eval_reward"]).axes[0].lines) == 1
    with pytest.raises(ValueError, match="No run has 'rewrd'"):
        plot.plot(directories, ["rewrd"])
