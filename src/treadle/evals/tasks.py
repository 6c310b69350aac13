"""From a task's name and options to its examples. Nothing here needs a model, or torch."""

import importlib.util
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.data.corpus import open_held_out
from treadle.data.inputs import expand_paths
from treadle.data.rows import Source
from treadle.data.source_records import source_tables
from treadle.errors import InputError
from treadle.evals import own_files
from treadle.evals.answers import Judge, judge_as_squad, judge_final_answer, judge_gsm8k
from treadle.evals.examples import (
    Example,
    MultipleChoice,
    read_gsm8k,
    read_hellaswag,
    read_nq,
    read_simpleqa_wiki,
)
from treadle.evals.harness_tasks import load_harness_tasks
from treadle.evals.hub_rows import cached_hub_rows, pin_or_recall
from treadle.extras import install_command
from treadle.recipe.data import Data, SourceSpec
from treadle.recipe.housekeeping import Task
from treadle.tables.cells import find_column
from treadle.tables.headers import HeaderTest
from treadle.tables.records import Record
from treadle.text.tokenizer import Tokenizer

LOSS = "loss"
LAYOUT_OPTIONS = ("seq_len", "document_masking")
HARNESS_PREFIX = "lm_eval:"
_FILE_OPTIONS = ("encoding", "sheet")
_OPTIONS = ("shots", "chat", "max_tokens", *LAYOUT_OPTIONS, *_FILE_OPTIONS)
_RESERVED_LABELS = ("step", "format_version")


@dataclass(frozen=True)
class Protocol:
    """How a benchmark is read and posed."""

    read: Callable[[Sequence[Record]], Sequence[Example]]
    is_header: HeaderTest
    hub: str | None = None
    split: str = "validation"
    shots: int = 0
    header: str = ""
    separator: str = "\n\n"
    """Between one solved example and the next."""
    config: str | None = None
    """Of the dataset `hub`."""
    judge: Judge | None = judge_as_squad
    """Of what the model writes to a question. None measures the right answer's likelihood."""
    allows_reasoning: bool = False
    """Whether a reply may think first. Stops, `max_tokens` and the judge apply to the rest."""
    stops: tuple[str, ...] = ()
    max_tokens: int = 256


def _has(column: str) -> HeaderTest:
    return lambda columns: find_column(columns, column) is not None


_SHORT_ANSWERS: dict[str, Any] = {
    "shots": 5,
    "header": "Answer these questions:\n\n",
    "separator": "\n",
    "max_tokens": 32,
}
_SIMPLEQA = (read_simpleqa_wiki, _has("problem"), "basicv8vc/SimpleQA", "test")
BENCHMARKS = {
    "hellaswag": Protocol(read_hellaswag, _has("endings"), "Rowan/hellaswag"),
    "nq": Protocol(
        read_nq,
        _has("question"),
        "google-research-datasets/nq_open",
        stops=("\n", ".", ","),
        **_SHORT_ANSWERS,
    ),
    # Its answers hold dates and initials, so only a line break ends one.
    "simpleqa_wiki": Protocol(*_SIMPLEQA, stops=("\n",), **_SHORT_ANSWERS),
    "simpleqa_wiki_nll": Protocol(*_SIMPLEQA, judge=None, **_SHORT_ANSWERS),
    "gsm8k": Protocol(
        read_gsm8k,
        _has("question"),
        "openai/gsm8k",
        "test",
        config="main",
        shots=5,
        judge=judge_gsm8k,
        allows_reasoning=True,
        stops=("Question:",),
        max_tokens=512,
    ),
}
_OWN_FILE = Protocol(
    own_files.read_own_file,
    own_files.is_header,
    judge=judge_final_answer,
    allows_reasoning=True,
    stops=("\n",),
)


@dataclass(frozen=True)
class ExampleTask:
    """Multiple choice or questions."""

    options: Task
    protocol: Protocol
    examples: Sequence[Example]
    shots: int
    revision: str | None

    @property
    def numbers(self) -> range:
        """The examples to score."""
        return chosen(self.options, len(self.examples))

    def solved_before(self, number: int) -> list[Example]:
        """Few-shot examples from the same half: the same ones in every run, whatever the limit."""
        pool = _half(self.options, len(self.examples))
        drawn = random.Random(number).sample(pool, self.shots + 1)
        return [self.examples[other] for other in drawn if other != number][: self.shots]

    def prompt(self, number: int) -> str:
        protocol = self.protocol
        solved = (f"{e.prompt} {e.answer}{protocol.separator}" for e in self.solved_before(number))
        return protocol.header + "".join(solved) + self.examples[number].prompt


@dataclass(frozen=True)
class LossTask:
    options: Task
    source: SourceSpec

    def open(
        self, data: Data, tokenizer: Tokenizer, vocab_size: int | None
    ) -> tuple[Source, range]:
        """The text in rows as `data` lays them out, and the numbers of those to score."""
        stated = self.options.model_dump(include=set(LAYOUT_OPTIONS), exclude_none=True)
        layout = data.model_copy(update=stated)
        rows = open_held_out(self.source, layout, tokenizer, vocab_size)
        return rows, chosen(self.options, len(rows))


@dataclass(frozen=True)
class HarnessTask:
    """A task, group or tag of lm-eval."""

    options: Task
    parts: dict[str, Any]
    """lm-eval's task objects, by name."""


OpenTask = ExampleTask | LossTask | HarnessTask


def chosen(options: Task, count: int) -> range:
    """Which of `count` examples the options `half` and `limit` leave."""
    if not (numbers := _half(options, count)[: options.limit]):
        raise InputError(f"The task {options.name} has no examples to score.")
    return numbers


def _half(options: Task, count: int) -> range:
    return range(count) if options.half is None else range(options.half == "second", count, 2)


def task_labels(tasks: Sequence[Task]) -> list[str]:
    """The names of the scores. Tasks of one name are told apart by their files: `loss:code`."""
    repeats = Counter(task.name for task in tasks if task.label is None)
    labels = []
    for task in tasks:
        place = Path(task.path or task.hub or "").stem
        label = task.label or (f"{task.name}:{place}" if repeats[task.name] > 1 else task.name)
        if label in labels or label in _RESERVED_LABELS:
            raise InputError(
                f"The name '{label}' is taken. Give the task another `label` in the recipe, or "
                "score it in a command of its own."
            )
        labels.append(label)
    return labels


def open_tasks(tasks: Sequence[Task]) -> dict[str, OpenTask]:
    """Read, download and check each task. The keys are the names of the scores."""
    return {label: open_task(task) for label, task in zip(task_labels(tasks), tasks, strict=True)}


def protocol_of(task: Task) -> Protocol | None:
    """A task's protocol: None for the loss, and for lm-eval's tasks."""
    if task.name == LOSS or task.name.startswith(HARNESS_PREFIX):
        return None
    if task.name in BENCHMARKS and (task.name, task.version) != ("gsm8k", 1):
        return BENCHMARKS[task.name]
    if not (task.path or task.hub):
        return None
    if task.version == 1:
        return replace(_OWN_FILE, judge=judge_as_squad, allows_reasoning=False)
    return _OWN_FILE


def takes(task: Task, option: str) -> bool:
    """Whether a task of this name can have the option. Its file may still rule it out."""
    if option in _FILE_OPTIONS:
        return task.path is not None
    if task.name == LOSS:
        return option in ("limit", *LAYOUT_OPTIONS)
    protocol = protocol_of(task)
    if option == "chat":
        return protocol is None or protocol.hub is None or task.name == "gsm8k"
    if option == "max_tokens":
        return protocol is None or (protocol.judge is not None and task.name != "hellaswag")
    return option not in LAYOUT_OPTIONS


def open_task(task: Task) -> OpenTask:
    _refuse_options(task, *(key for key in _OPTIONS if not takes(task, key)))
    if task.name == LOSS:
        return _open_loss(task)
    if protocol := protocol_of(task):
        return _open_examples(task, protocol)
    _refuse_options(task, "path", "hub", "config", "split", "revision")
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(
            f"{_unknown_task(task.name)} For lm-eval's tasks, run: {install_command('lm-eval')}"
        )
    name = task.name.removeprefix(HARNESS_PREFIX)
    parts = load_harness_tasks(name, [LOSS, *BENCHMARKS], _unknown_task(name))
    if all(part.OUTPUT_TYPE != "generate_until" for part in parts.values()):
        _refuse_options(task, "max_tokens")
    if all(part.OUTPUT_TYPE == "loglikelihood_rolling" for part in parts.values()):
        _refuse_options(task, "chat")
    return HarnessTask(task, parts)


def _unknown_task(name: str) -> str:
    return (
        f"There is no task '{name}'. The built-in ones are {', '.join([LOSS, *BENCHMARKS])}, and "
        "NAME=FILE scores your own multiple-choice or question file."
    )


def _refuse_options(task: Task, *keys: str) -> None:
    for key in keys:
        if getattr(task, key) is not None:
            raise InputError(f"The option {key} does not apply to the task {task.name}. Remove it.")


def _open_loss(task: Task) -> LossTask:
    if task.path:
        expand_paths([task.path])
        return LossTask(task, _file_source(task))
    if not task.hub:
        raise InputError("The task loss needs some text: loss=FILE or loss=hub:DATASET.")
    # The limit caps the documents too, or a look at a large dataset would download all of it.
    documents = task.limit and task.limit * (2 if task.half else 1)
    source = _hub_source(task, task.hub, "validation")
    return LossTask(task, source.model_copy(update={"limit": documents}))


def _file_source(task: Task) -> SourceSpec:
    return SourceSpec(path=task.path, encoding=task.encoding, sheet=task.sheet)


def _hub_source(task: Task, hub: str, split: str, config: str | None = None) -> SourceSpec:
    split, config = task.split or split, task.config or config
    return pin_or_recall(SourceSpec(hub=hub, config=config, split=split, revision=task.revision))


def _open_examples(task: Task, protocol: Protocol) -> ExampleTask:
    records, revision = _read_records(task, protocol)
    examples = protocol.read(records) if records else []
    if not examples:
        raise InputError(
            f"{task.path or task.hub or protocol.hub} has no example for {task.name}. It needs a "
            "header, then a question on each row."
        )
    if isinstance(examples[0], MultipleChoice):
        _refuse_options(task, "chat", "max_tokens")
    chosen(task, len(examples))
    others = len(_half(task, len(examples))) - 1
    if task.shots is not None and task.shots > others:
        raise InputError(
            f"{task.shots} shots need more examples than the {others + 1} of the task {task.name}. "
            f"Ask for at most {others}."
        )
    shots = min(protocol.shots, others) if task.shots is None else task.shots
    return ExampleTask(task, protocol, examples, shots, revision)


def _read_records(task: Task, protocol: Protocol) -> tuple[list[Record], str | None]:
    if task.path:
        tables = source_tables(_file_source(task), None, protocol.is_header)
        return [record for _, records in tables for record in records], None
    hub = task.hub or protocol.hub or ""
    source = _hub_source(
        task, hub, protocol.split, protocol.config if hub == protocol.hub else None
    )
    rows = enumerate(cached_hub_rows(source))
    return [Record(row, str(source.hub), number) for number, row in rows], source.revision
