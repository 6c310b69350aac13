"""Running lm-eval's tasks on treadle's own decoder, whatever format the model is stored in."""

import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import LM

from treadle.evals.harness_tasks import task_manager
from treadle.evals.metrics import Scores
from treadle.evals.scorer import Scorer
from treadle.evals.tasks import HARNESS_PREFIX, HarnessTask, chosen

DEFAULT_MAX_TOKENS = 256


class HarnessModel(LM):  # type: ignore[misc]
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self._scorer = scorer

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        endings: dict[str, list[str]] = defaultdict(list)
        for request in requests:
            endings[request.args[0]].append(request.args[1])
        groups = self._scorer.likelihoods(list(endings.items()))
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
        for (stops, max_tokens), numbers in by_settings.items():
            prompts = self._scorer.encode([requests[number].args[0] for number in numbers])
            written = self._scorer.write(prompts, max_tokens=max_tokens, stops=stops)
            texts.update(zip(numbers, written, strict=True))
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
            model=HarnessModel(scorer),
            tasks=[name],
            task_manager=task_manager(),
            num_fewshot=options.shots,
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
    """lm-eval seeds the global generators, and would fork a pool for one chunk of resamples.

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
