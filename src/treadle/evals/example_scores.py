"""Scoring multiple choice and questions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.evals.answers import Judge
from treadle.evals.examples import MultipleChoice, Question
from treadle.evals.metrics import Scores, means, ratio
from treadle.evals.scorer import REASONING_TOKENS, Scorer
from treadle.evals.tasks import ExampleTask
from treadle.text.chat import prompt_ids, reply_stop_ids


def score_examples(scorer: Scorer, task: ExampleTask) -> Scores:
    examples = {number: task.examples[number] for number in task.numbers}
    questions = {n: example for n, example in examples.items() if isinstance(example, Question)}
    if not questions:
        return _choose(
            scorer, task, {n: e for n, e in examples.items() if isinstance(e, MultipleChoice)}
        )
    if task.protocol.judge is None:
        return _measure_answers(scorer, task, questions)
    return _answer(scorer, task, questions, task.protocol.judge)


def _best(values: Sequence[float]) -> int:
    return values.index(max(values))


def _choose(scorer: Scorer, task: ExampleTask, examples: dict[int, MultipleChoice]) -> Scores:
    requests = [(task.prompt(n), [f" {o}" for o in e.options]) for n, e in examples.items()]
    found = scorer.likelihoods(requests)
    rows = []
    for (number, example), (prompt, _), its in zip(examples.items(), requests, found, strict=True):
        sums = [likelihood.log_probability for likelihood in its]
        per_character = [s / max(1, len(o)) for s, o in zip(sums, example.options, strict=True)]
        rows.append(
            {
                "index": number,
                "prompt": prompt,
                "choices": example.options,
                "gold": example.gold,
                "chosen": _best(sums),
                "log_probabilities": sums,
                "acc": int(_best(sums) == example.gold),
                "acc_norm": int(_best(per_character) == example.gold),
            }
        )
    return Scores(means(rows, "acc", "acc_norm"), rows)


def _measure_answers(scorer: Scorer, task: ExampleTask, examples: dict[int, Question]) -> Scores:
    requests = [(task.prompt(n), [f" {example.answer}"]) for n, example in examples.items()]
    rows: list[dict[str, Any]] = [
        {
            "index": number,
            "prompt": prompt,
            "reference": example.answer,
            "nll": -likelihood.log_probability,
            "tokens": likelihood.tokens,
        }
        for (number, example), (prompt, _), (likelihood,) in zip(
            examples.items(), requests, scorer.likelihoods(requests), strict=True
        )
    ]
    nlls = [row["nll"] for row in rows]
    per_token = ratio("nll_per_token", nlls, [row["tokens"] for row in rows])
    per_character = ratio("nll_per_char", nlls, [len(row["reference"]) for row in rows])
    return Scores(means(rows, "nll") | per_token | per_character, rows)


def _answer(
    scorer: Scorer, task: ExampleTask, examples: dict[int, Question], judge: Judge
) -> Scores:
    tokenizer, protocol, most = scorer.loaded.tokenizer, task.protocol, task.options.max_tokens
    reasoning = (0 if most else REASONING_TOKENS) if protocol.allows_reasoning else None
    write = partial(
        scorer.write, max_tokens=most or _room(scorer, task), reasoning_tokens=reasoning
    )
    wants_chat = bool(tokenizer.chat_template) if task.options.chat is None else task.options.chat
    if wants_chat and all(example.chat for example in examples.values()):
        chats = [prompt_ids(tokenizer, _chat(task, n, e), e.variables) for n, e in examples.items()]
        prompts = [tokenizer.decode(ids) for ids in chats]
        written = write(chats, stop_ids=reply_stop_ids(tokenizer))
    else:
        prompts = [task.prompt(number) for number in examples]
        # Where right answers have several lines, only the next question can end one.
        has_lines = any("\n" in example.answer for example in task.examples)
        stops = ("\nQuestion:", "\nQ:") if has_lines and "\n" in protocol.stops else protocol.stops
        written = write(scorer.encode(prompts), stops=stops)
    rows = []
    for (number, example), prompt, reply in zip(examples.items(), prompts, written, strict=True):
        answer = (reply.answer or "").strip()
        judged = judge(answer, example.answers)
        rows.append(
            {
                "index": number,
                "prompt": prompt,
                "reference": example.answers if len(example.answers) > 1 else example.answer,
                **({"reasoning": reply.thought} if reply.thought else {}),
                "answer": answer,
                **judged,
            }
        )
    return Scores(means(rows, *judged), rows)


def _room(scorer: Scorer, task: ExampleTask) -> int:
    """The tokens of a reply. Outside the published short answers, every reference must fit."""
    if not task.protocol.allows_reasoning:
        return task.protocol.max_tokens
    references = scorer.encode([f" {example.answer}" for example in task.examples])
    return max(task.protocol.max_tokens, *(len(ids) + 1 for ids in references))


def _chat(task: ExampleTask, number: int, example: Question) -> list[dict[str, str]]:
    """The example's system message, the solved examples as earlier turns, then the question."""
    own = example.chat or []
    turns = [turn for turn in own if turn["role"] == "system"]
    for solved in task.solved_before(number):
        asked = solved.chat if isinstance(solved, Question) else None
        turns += [turn for turn in asked or [] if turn["role"] != "system"]
        turns.append({"role": "assistant", "content": solved.answer})
    return turns + [turn for turn in own if turn["role"] != "system"]
