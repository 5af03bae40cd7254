r"""A reward for math problems, from math-verify: `reward_funcs: experiments/maths.py:correct`.

Only the final answer is graded. It is the first of these that exists in the text after `</think>`: the last
`\boxed{}`, the expression after the last "Answer:" or "answer is", and the last LaTeX span if no digit follows it.
Adjacent answers such as `\boxed{7}, \boxed{8}` form one set, so a list of guesses does not match a single value.

Answers are parsed as LaTeX, because math-verify's parser for plain expressions calls `eval`. An answer such as
9^{9^{9^9}} blocks signal handlers, so parsing runs in worker processes that are killed after `ANSWER_TIMEOUT`.
"""

import atexit
import json
import logging
import os
import queue
import re
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

ANSWER_TIMEOUT = 3.0  # seconds
MAX_ANSWER_LENGTH = 1000  # characters
WORKER_COUNT = min(4, os.cpu_count() or 1)

BOX_TOKEN = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
ANSWER_LABEL = re.compile(r"\banswer(?: is\b|\**:)[\s:*]*", re.IGNORECASE)
EXPRESSION_END = re.compile(r"\n|\.\s|\*\*|(?<![\\{a-z])(?!(?:and|or)\b)[a-z]{2}", re.IGNORECASE)
LATEX_SPAN = re.compile(r"(?<!\\)(?:\$\$?|\\[(\[])((?:\\[^()\[\]]|[^\\$])+)(?:\$\$?|\\[)\]])")
LIST_SEPARATOR = re.compile(r"(?:[\s,;$*{}-]|\\[,;()\[\] ]|\\q?quad|\\text|and|or|\w ?=)*")
THOUSANDS_SPACE = re.compile(r"(?<=\d)(?<![\^_]\d)(?:\s|\\,)(?=\d{3}\b)")

type Span = tuple[int, int, str]  # start index, end index, content
type Worker = subprocess.Popen[str]

idle_workers: queue.LifoQueue[Worker] = queue.LifoQueue()


def correct(completions: list[Any], answer: list[Any], **kwargs: Any) -> list[float | None]:
    """Return 1 if the final answer equals `answer` (in GSM8K, the part after ####), or None if `answer` is invalid."""
    finish_reasons = kwargs.get("finish_reasons") or ["stop"] * len(completions)
    pairs = []
    for completion, gold, finish_reason in zip(completions, answer, finish_reasons, strict=True):
        text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
        if finish_reason == "length" and "</think>" not in text:
            text = ""  # the chat template may have opened a <think> block in the prompt
        pairs.append((normalize_latex(extract_final_answer(text)), normalize_gold(gold)))
    unique_pairs = list(dict.fromkeys(pairs))
    with ThreadPoolExecutor(WORKER_COUNT) as executor:
        scores = dict(zip(unique_pairs, executor.map(grade_pair, unique_pairs), strict=True))
    return [scores[pair] for pair in pairs]


def extract_final_answer(text: str) -> str:
    """Return the final answer as LaTeX, or an empty string if `text` has none."""
    text = text.rpartition("</think>")[2]
    if "<think>" in text:
        return ""
    if boxes := find_boxes(text):
        return join_trailing_list(text, boxes)
    _, *labeled_texts = ANSWER_LABEL.split(text)
    if labeled_texts:
        masked_text = LATEX_SPAN.sub(lambda match: "0" * len(match[0]), labeled_texts[-1])  # a span can contain words
        length = len(EXPRESSION_END.split(masked_text, maxsplit=1)[0])
        return LATEX_SPAN.sub(r"\1", labeled_texts[-1][:length]).rstrip(" .,;(")
    spans = [(match.start(), match.end(), match[1]) for match in LATEX_SPAN.finditer(text)]
    if not spans or re.search(r"\d", text[spans[-1][1] :]):
        return ""
    return join_trailing_list(text, spans)


def find_boxes(text: str) -> list[Span]:
    """Return the outermost boxes. An unclosed box has empty content."""
    boxes = []
    opening = None
    depth = 0
    for token in BOX_TOKEN.finditer(text):
        if opening is None and len(token[0]) > 2:
            opening = token
            depth = 1
        elif opening is not None and len(token[0]) != 2:  # an escaped brace has 2 characters
            depth += -1 if token[0] == "}" else 1
            if depth == 0:
                boxes.append((opening.start(), token.end(), text[opening.end() : token.start()]))
                opening = None
    return boxes if opening is None else [(opening.start(), len(text), "")]


def join_trailing_list(text: str, spans: list[Span]) -> str:
    """Join the last span with the preceding spans that only `LIST_SEPARATOR` separates from it."""
    first = len(spans) - 1
    while first > 0 and LIST_SEPARATOR.fullmatch(text[spans[first - 1][1] : spans[first][0]]):
        first -= 1
    return ", ".join(dict.fromkeys(content.strip() for _, _, content in spans[first:]))


def normalize_gold(gold: Any) -> str:
    if gold is None or gold != gold:  # NaN marks a missing value in pandas
        return ""
    text = str(gold).rpartition("####")[2]
    return normalize_latex(extract_final_answer(text) or text)


def normalize_latex(latex: str) -> str:
    """Remove dollar signs and digit grouping, and expand 3e-05, in which LaTeX would read Euler's number."""
    latex = re.sub(r"\\?\$", "", THOUSANDS_SPACE.sub("", latex)).strip()
    if len(latex) > MAX_ANSWER_LENGTH:
        return ""
    return f"{Decimal(latex):f}" if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", latex) else latex


def grade_pair(pair: tuple[str, str]) -> float | None:
    """Grade (answer, gold) in a worker. A timeout scores 0."""
    worker = acquire_worker()
    print(json.dumps(pair), file=worker.stdin, flush=True)
    response = read_response(worker, ANSWER_TIMEOUT)
    if not response:
        stop_worker(worker)
        return 0.0
    idle_workers.put(worker)
    return json.loads(response)


def acquire_worker() -> Worker:
    try:
        while (worker := idle_workers.get_nowait()).poll() is not None:
            stop_worker(worker)
    except queue.Empty:
        worker = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(worker.kill)
        if read_response(worker, timeout=120) != "ready\n":
            stop_worker(worker)
            raise RuntimeError("The math grader did not start. Run `pip install math-verify`.") from None
    return worker


def read_response(worker: Worker, timeout: float) -> str:
    """Return one line, or an empty string if the worker exited or `timeout` seconds passed."""
    assert worker.stdout is not None
    readable, _, _ = select.select([worker.stdout], [], [], timeout)
    return worker.stdout.readline() if readable else ""


def stop_worker(worker: Worker) -> None:
    worker.kill()
    worker.communicate()
    atexit.unregister(worker.kill)


def run_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit without a traceback on Ctrl-C
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are disabled
    import math_verify

    def parse_latex(latex: str) -> list[Any]:
        extraction = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
        return math_verify.parse(rf"\boxed{{{latex}}}", extraction, "no_fallback", "first_match", parsing_timeout=None)

    math_verify.verify(parse_latex("1/2"), parse_latex("x"), timeout_seconds=None)  # loads the grammar
    print("ready", flush=True)
    for answer, gold in map(json.loads, sys.stdin):
        signal.alarm(60)  # the default action terminates a blocked worker whose parent was killed
        expected = parse_latex(gold)
        leading_zeros = re.match(r"-?0?\.(0*)", gold)
        decimals = 6 + (len(leading_zeros[1]) if leading_zeros else 0)  # so that 0 does not match 0.0000003
        is_equal = math_verify.verify(expected, parse_latex(answer), float_rounding=decimals, timeout_seconds=None)
        signal.alarm(0)
        print(json.dumps(float(is_equal) if expected else None), flush=True)


if __name__ == "__main__":
    run_worker()
