"""`experiments/maths.py:correct` grades the final answer only."""

import signal

import pytest
from training import run_training

from experiments import maths

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("math_reward")]


@pytest.mark.parametrize(
    "completion, answer, expected",
    [
        # Reasoning blocks
        (r"<think>Perhaps \boxed{4}, but", "4", 0),
        (r"<think>Perhaps \boxed{4}.</think>\boxed{7}", "7", 1),
        (r"<think>Perhaps \boxed{4}.</think>\boxed{7}", "4", 0),
        (r"Perhaps \boxed{4}.</think>\boxed{7}", "7", 1),
        (r"Perhaps \boxed{4}.</think>I do not know.", "4", 0),
        (r"<think>a</think>\boxed{4}<think>Or", "4", 0),
        # Answers without a box
        ("We get $y = 2$, so the sum is 31. Answer: 31", "2", 0),
        ("We get $y = 2$, so the sum is 31. Answer: 31", "31", 1),
        ("We get $y = 2$, so the sum is 31.", "2", 0),
        ("**Final Answer:** $1,250 per month.", "1250", 1),
        ("The answer is **3.5**. It took 2 steps.", "3.5", 1),
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"Answer: 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"The answer is \(\frac{3}{4}\).", "0.75", 1),
        ("The answer is $5$ for $x = 3$.", "5", 1),
        ("Answer:\n$$\nab + 1\n$$", "1 + ba", 1),
        ("From $x = 1$ we get $$x + 6 = 7$$", "7", 1),
        ("no idea", "7", 0),
        ("", "7", 0),
        # Corrections and lists
        (r"\boxed{3}. That was wrong; it is \boxed{8}", "8", 1),
        (r"\boxed{3}. That was wrong; it is \boxed{8}", "3", 0),
        (r"\boxed{3}. That was wrong; it is \boxed{8", "3", 0),
        (r"First $7$, but \boxed{8}", "7", 0),
        (r"\boxed{7}, \boxed{8}, \boxed{9}", "8", 0),
        (r"\boxed{7}, \boxed{8}, \boxed{9}", "9", 0),
        (r"$\boxed{7}$ or $\boxed{8}$", "8", 0),
        (r"\boxed{7, 8, 9}", "8", 0),
        ("Answer: 7 or 8", "7", 0),
        ("Answer: 7 or 8", "8", 0),
        ("$7$, $8$", "8", 0),
        (r"$x = \boxed{2}$ and $x = \boxed{3}$", "3, 2", 1),
        ("\\boxed{8}\n\n\\boxed{8}", "8", 1),
        # Notation
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        (r"\boxed{\$18 \text{ dollars}}", "18", 1),
        (r"\boxed{70{,}000}", "70000", 1),
        (r"\boxed{1\,250}", "1250", 1),
        (r"\boxed{1250}", "1\u00a0250", 1),
        (r"\boxed{25\%}", "25", 1),
        (r"\boxed{\boxed{5}}", "5", 1),
        # Formats of the answer column
        (r"\boxed{45}", r"\$45", 1),
        (r"\boxed{45}", "$45", 1),
        (r"\boxed{0.00003}", 3e-05, 1),
        (r"\boxed{3 \times 10^{-5}}", "3E-05", 1),
        (r"\boxed{0}", 3e-07, 0),
        (r"\boxed{7}", 7, 1),
        (r"\boxed{0}", 0, 1),
        (r"\boxed{1,000}", "Sum them.\n#### 1,000", 1),
        (r"\boxed{0.5}", r"$\frac{1}{2}$", 1),
        (r"\boxed{6}", r"Since $x = 2$, the product is $\boxed{6}$.", 1),
        (r"\boxed{7}", "", None),
        (r"\boxed{7}", None, None),
        ("no idea", float("nan"), None),
    ],
)
def test_final_answer_gets_expected_score(completion, answer, expected):
    chat = [{"role": "assistant", "content": completion}]
    assert maths.correct([completion, chat], [answer, answer]) == [expected, expected]


def test_truncated_completion_scores_only_after_reasoning_ends():
    completions = [r"Perhaps \boxed{4}, but", r"Yes.</think>\boxed{4}, because", r"\boxed{4}"]
    assert maths.correct(completions, ["4"] * 3, finish_reasons=["length", "length", "stop"]) == [0, 1, 1]


def test_scores_keep_completion_order():
    completions = [rf"\boxed{{{index % 11}}}" for index in range(256)]
    answers = [index % 7 for index in range(256)]
    assert maths.correct(completions, answers) == [index % 11 == index % 7 for index in range(256)]


@pytest.mark.parametrize("template", [r"\boxed{CODE}", "Answer: CODE", "$CODE$", r"\boxed{\text{CODE}}"])
def test_completion_is_not_executed(tmp_path, template):
    marker_path = tmp_path / "executed"
    completion = template.replace("CODE", f"open('{marker_path}', 'w')")
    assert maths.correct([completion], ["7"]) == [0]
    assert not marker_path.exists()


@pytest.mark.parametrize("fragment", [r"\boxed{", r"\boxed{1},", "$", r"\(", "answer: ", "1", " ", "{"])
def test_repetitive_completion_scores_zero(fragment):
    assert maths.correct(["Answer: " + fragment * 50_000], ["7"]) == [0]


def test_answer_that_exceeds_timeout_scores_zero():
    assert maths.correct([r"\boxed{9^{9^{9^{9}}}}", r"\boxed{7}"], ["7", "7"]) == [0, 1]


def test_unresponsive_worker_is_replaced(monkeypatch):
    worker = maths.acquire_worker()
    worker.send_signal(signal.SIGSTOP)
    maths.idle_workers.put(worker)
    with monkeypatch.context() as patch:
        patch.setattr(maths, "ANSWER_TIMEOUT", 0.1)
        assert maths.correct(["$7$"], ["7"]) == [0]
    assert worker.poll() is not None
    assert maths.correct(["$7$"], ["7"]) == [1]


def test_worker_that_exited_while_idle_is_replaced():
    worker = maths.acquire_worker()
    worker.kill()
    worker.wait()
    maths.idle_workers.put(worker)
    assert maths.correct(["$7$"], ["7"]) == [1]


def test_reward_loads_by_file_reference(model_directory, tmp_path):
    arguments = {"train_dataset": [{"prompt": "w1", "answer": "7"}]}
    reference = f"{maths.__file__}:correct"
    run = run_training(model_directory, tmp_path, arguments, reward_funcs=[reference], max_steps=1)
    assert run.history[0]["rewards/correct/mean"] == 0
