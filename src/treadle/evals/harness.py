"""Running lm-eval's tasks on treadle's own decoder, whatever format the model is stored in."""

import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import LM

from treadle.evals.harness_tasks import task_manager
from treadle.evals.metrics import Scores
from treadle.evals.scorer import REASONING_TOKENS, Scorer
from treadle.evals.tasks import HARNESS_PREFIX, HarnessTask, chosen
from treadle.recipe.housekeeping import Task
from treadle.text.chat import chat_format, reply_stop_ids

DEFAULT_MAX_TOKENS = 256


class HarnessModel(LM):  # type: ignore[misc]
    def __init__(self, scorer: Scorer, options: Task) -> None:
        super().__init__()
        self._scorer, self._options = scorer, options
        self._encode = scorer.encode_rendered if options.chat else scorer.encode

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval files its prompts."""
        return self._scorer.loaded.tokenizer.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without the generation prompt, the last message is the start of the reply."""
        prompt = chat_format(self._scorer.loaded.tokenizer).prompt_text
        if add_generation_prompt:
            return prompt(chat_history)
        return prompt(chat_history[:-1]) + chat_history[-1]["content"]

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        endings: dict[str, list[str]] = defaultdict(list)
        for request in requests:
            endings[request.args[0]].append(request.args[1])
        groups = self._scorer.likelihoods(list(endings.items()), self._encode)
        found = {context: iter(group) for context, group in zip(endings, groups, strict=True)}
        in_order = (next(found[request.args[0]]) for request in requests)
        return [(likelihood.log_probability, likelihood.is_greedy) for likelihood in in_order]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        groups = self._scorer.likelihoods([("", [request.args[0]]) for request in requests])
        return [likelihood.log_probability for (likelihood,) in groups]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        by_settings: dict[tuple[tuple[str, ...], int], list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            by_settings[_generation_settings(request)].append(number)
        texts: dict[int, str] = {}
        write, most = self._scorer.write, self._options.max_tokens
        if self._options.chat:
            stop_ids = reply_stop_ids(self._scorer.loaded.tokenizer)
            write = partial(
                write, stop_ids=stop_ids, reasoning_tokens=0 if most else REASONING_TOKENS
            )
        for (stops, max_tokens), numbers in by_settings.items():
            prompts = self._encode([requests[number].args[0] for number in numbers])
            written = write(prompts, max_tokens=most or max_tokens, stops=stops)
            texts.update(zip(numbers, (reply.answer or "" for reply in written), strict=True))
        return [texts[number] for number in range(len(requests))]


def _generation_settings(request: Any) -> tuple[tuple[str, ...], int]:
    settings = request.args[1]
    until = settings.get("until") or ()
    stops = filter(None, [until] if isinstance(until, str) else until)
    most = settings.get("max_gen_toks") or settings.get("max_new_tokens") or DEFAULT_MAX_TOKENS
    return tuple(stops), int(most)


def score_harness_task(scorer: Scorer, task: HarnessTask, label: str) -> dict[str, Scores]:
    """The scores of the task under `label`, and those of a group's members under `label/NAME`."""
    options = task.options
    name = options.name.removeprefix(HARNESS_PREFIX)
    numbers = {part: list(chosen(options, len(t.eval_docs))) for part, t in task.parts.items()}
    with redirect_stdout(sys.stderr), _contained():
        outcome = simple_evaluate(
            model=HarnessModel(scorer, options),
            tasks=[name],
            task_manager=task_manager(),
            num_fewshot=options.shots,
            apply_chat_template=bool(options.chat),
            samples=numbers if options.half else None,
            limit=None if options.half else options.limit,
            bootstrap_iters=1000,
            torch_random_seed=None,  # An inline evaluation must leave training's state alone.
        )
    scores = {}
    for part, metrics in outcome["results"].items():
        count = len(numbers[part]) if part in numbers else metrics.get("sample_len")
        examples = [_example(sample) for sample in outcome["samples"].get(part, [])]
        key = label if part == name else f"{label}/{part}"
        scores[key] = Scores({"count": count, **_renamed(metrics)}, examples)
    return scores


@contextmanager
def _contained() -> Iterator[None]:
    """Keep lm-eval's side effects in.

    lm-eval seeds the global generators, and would fork a pool for one chunk of resamples.

    A stop signal to the whole job would end that pool's workers, and leave it waiting for good.
    """
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if not os.environ.get("DISABLE_MULTIPROC"):
            os.environ["DISABLE_MULTIPROC"] = "1"
            restore.callback(os.environ.pop, "DISABLE_MULTIPROC")
        yield


def _renamed(metrics: dict[str, Any]) -> dict[str, float | None]:
    """`acc,none` becomes `acc`, and `acc_stderr,strict` becomes `acc_strict_stderr`."""
    renamed = {}
    for key, value in metrics.items():
        metric, comma, variant = key.partition(",")
        if comma:
            base = metric.removesuffix("_stderr")
            name = base + ("" if variant == "none" else f"_{variant}") + metric[len(base) :]
            renamed[name] = float(value) if isinstance(value, int | float) else None
    return renamed


def _example(sample: dict[str, Any]) -> dict[str, Any]:
    return {
        "index": sample["doc_id"],
        "prompt": sample["arguments"][0][0],
        "reference": str(sample["target"]),
        "answer": str(sample["filtered_resps"]),
        **{
            name: float(v)
            for name in sample["metrics"]
            if isinstance(v := sample[name], int | float)
        },
    }
