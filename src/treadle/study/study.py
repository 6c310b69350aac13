"""`treadle study`: read the documents, write the material, train, and score recall."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.console import note, short_count, warn
from treadle.data.inputs import expand_paths
from treadle.errors import InputError, TreadleError
from treadle.evals.examples import Example
from treadle.formats.find import find_model
from treadle.launch.slurm.options import SlurmOptions
from treadle.locks import folder_lock
from treadle.ownership import require_replaceable
from treadle.planning.resolve import resolve_offline
from treadle.recipe.schema import Recipe
from treadle.study.documents import read_documents
from treadle.study.folder import StudyFolder
from treadle.study.general import general_sample, write_held_out
from treadle.study.journal import open_journal
from treadle.study.material import Material
from treadle.study.methods import QUIZ, Syllabus
from treadle.study.passages import Passages
from treadle.study.prompts import load_prompts
from treadle.study.quiz import is_model_written, read_quiz, with_passages, write_quiz
from treadle.study.recall import examine
from treadle.study.report import write_report
from treadle.study.server import ServerWriter, server_address
from treadle.study.training import study_recipe, train_all
from treadle.study.writer import LocalWriter, Writer

TOKENS_PER_TOKEN = 50
IN_FLIGHT, TIMEOUT_SECONDS = 32, 600.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The command's flags, under their names."""

    model: str
    documents: Sequence[str]
    out: Path
    methods: Sequence[str]
    tokens: int | None
    quiz: Path | None
    general: Path | None
    prompts: Path | None
    writer: str | None
    writer_model: str | None
    max_tokens: int
    temperature: float
    concurrency: int | None
    timeout: float | None
    overrides: Sequence[str]

    def __post_init__(self) -> None:
        if not self.documents:
            raise InputError("Name the documents: files, folders or globs.")
        for name in ("tokens", "max_tokens", "concurrency", "timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if not 0 < self.temperature <= 2:
            raise InputError("--temperature must be above 0, for texts to differ, and at most 2.")
        if not self.address and (self.writer_model or self.concurrency or self.timeout):
            raise InputError("--writer-model, --concurrency and --timeout need a --writer URL.")

    @property
    def address(self) -> str | None:
        return server_address(self.writer or "")


@contextmanager
def open_study(settings: Settings) -> Iterator["Study"]:
    """Check all the input. Nothing is written or sent yet."""
    study = Study(settings)
    with closing(study.passages):
        yield study


class Study:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.folder = settings, StudyFolder(settings.out)
        self._servers = self.folder.read().get("servers", {})
        self._prompts = load_prompts(settings.prompts)
        self._quiz = settings.quiz and read_quiz(settings.quiz)
        if _files_of(settings.quiz) & _files_of(settings.general):
            raise InputError("The quiz lies among the general text, and would be trained on.")
        self._general = general_sample(settings.general)
        self.learner = find_model(settings.model)
        self._tokenizer = self.learner.load_tokenizer()
        require_replaceable(*map(self.folder.material, settings.methods))
        resolve_offline(self._recipe(settings.methods[0], 1))
        self.passages = Passages(read_documents(self._files()), self._tokenizer)
        if not self.passages.count:
            raise InputError(
                "There is no document to study. Give text, Markdown, HTML, PDF or Word files, or "
                "JSON Lines with a field 'text'."
            )
        self.tokens = settings.tokens or TOKENS_PER_TOKEN * self.passages.tokens
        note(
            f"{self.passages.documents:,} documents, in {self.passages.count:,} passages of "
            f"{short_count(self.passages.tokens)} tokens. Each method gets "
            f"{short_count(self.tokens)} tokens of material."
        )

    def write(self, shard: tuple[int, int] | None = None) -> dict[str, Any]:
        """Write the material, or one shard's part. The last shard to end saves it all."""
        methods = self.settings.methods
        with self._writing(methods, shard) as material, ExitStack() as stack:
            if shard:
                stack.enter_context(folder_lock(self.folder.path, wait=True))
                if not material.is_complete(methods):
                    return {"out": self.folder.path, "complete": False}
            return self._save(material)

    def run(self, jobs: int | None, slurm: SlurmOptions | None) -> dict[str, Any]:
        settings, folder = self.settings, self.folder
        wanted = [*settings.methods, *([] if self._quiz else [QUIZ])]
        with self._writing(wanted, None) as material:
            result = self._save(material)
            material.save("repeat", folder.documents)
            quiz = self._quiz or write_quiz(material, folder.quiz)
            if not quiz:
                warn("the writer gave no usable question, so recall is not scored. Give a --quiz.")
            result["quiz"] = {
                "path": settings.quiz or folder.quiz,
                "questions": len(quiz),
                "model_written": not settings.quiz or is_model_written(settings.quiz),
            }
            result["general_text"] = write_held_out(self._general, folder.general)
            self._train_and_score(result, quiz, jobs, slurm)
        return result

    def writer(self) -> Writer:
        settings = self.settings
        if (address := settings.address) is None:
            return LocalWriter(settings.writer or settings.model)
        limits = settings.concurrency or IN_FLIGHT, settings.timeout or TIMEOUT_SECONDS
        return ServerWriter(address, settings.writer_model, self._servers.get(address), *limits)

    def begin(self, writer: Writer | None) -> None:
        address = self.settings.address
        self.folder.begin({address: writer.identity} if address and writer else {})

    @contextmanager
    def _writing(self, methods: Sequence[str], shard: tuple[int, int] | None) -> Iterator[Material]:
        settings = self.settings
        writer = None if set(methods) == {"repeat"} else self.writer()
        self.begin(writer)
        name = f"shard-{shard[0] % shard[1]}-of-{shard[1]}" if shard else "all"
        with ExitStack() as stack:
            if not shard:
                stack.enter_context(folder_lock(self.folder.path))
            journal = stack.enter_context(open_journal(self.folder.requests, name))
            syllabus = Syllabus(
                self._prompts,
                self._tokenizer,
                self.tokens / self.passages.tokens,
                writer.identity if writer else "",
                settings.max_tokens,
                settings.temperature,
                journal.get,
            )
            material = Material(self.passages, syllabus, journal)
            if writer:
                with closing(writer):
                    material.write(writer, methods, shard or (0, 1))
            yield material

    def _save(self, material: Material) -> dict[str, Any]:
        settings, methods = self.settings, {}
        for method in settings.methods:
            path = self.folder.material(method)
            counts = material.save(method, path)
            methods[method] = {"material": path, **counts}
            if method != "repeat" and counts["tokens"] < 0.9 * self.tokens:
                warn(f"{method} has only {counts['tokens']:,} of its {self.tokens:,} tokens.")
        name = material.syllabus.writer
        return {
            "out": self.folder.path,
            "complete": True,
            "learner": settings.model,
            "writer": (name if settings.address else settings.writer or settings.model)
            if name
            else None,
            "documents": self.passages.documents,
            "passages": self.passages.count,
            "document_tokens": self.passages.tokens,
            "methods": methods,
        }

    def _train_and_score(
        self,
        result: dict[str, Any],
        quiz: list[Example],
        jobs: int | None,
        slurm: SlurmOptions | None,
    ) -> None:
        folder = self.folder
        recipes = {method: self._recipe(method, self.tokens) for method in self.settings.methods}
        runs = train_all(recipes, folder, jobs, slurm)
        for method, run in runs.items():
            if run.receipt is None:
                raise TreadleError(f"Training on {method} failed: {run.reason}")
        before = examine(self.learner, quiz, folder, "before", general=True)
        opened = with_passages(quiz, self.passages)
        reading = examine(self.learner, opened, folder, "with-document", general=False)
        result |= {"before": before.summary(), "with_document": reading.summary(before)}
        exams = {"before": before, "document in the prompt": reading}
        for method, run in runs.items():
            its = result["methods"][method]
            its |= {"status": run.status, "run": run.run.path, "model": None}
            its["trained_tokens"] = run.receipt and run.receipt.tokens
            if run.status == "finished":
                exams[method] = examine(
                    find_model(run.run.model), quiz, folder, method, general=True
                )
                its |= {"model": run.run.model, **exams[method].summary(before)}
        result["report"] = folder.report
        write_report(folder, result, exams)

    def _recipe(self, method: str, tokens: int) -> Recipe:
        general, overrides = self.settings.general, self.settings.overrides
        return study_recipe(self.learner, self.folder, method, tokens, general, overrides)

    def _files(self) -> list[tuple[Path, str]]:
        """Each file with its name. The quiz is none of them, even where it lies among them."""
        settings = self.settings
        excluded = _files_of(settings.quiz, settings.general, settings.prompts)
        found = expand_paths(settings.documents, outside=settings.out)
        paths = [path.absolute() for path in found if path.resolve() not in excluded]
        root = os.path.commonpath([path.parent for path in paths] or [Path()])
        return [(path, os.path.relpath(path, root)) for path in paths]


def _files_of(*places: Path | None) -> set[Path]:
    return {path.resolve() for path in expand_paths(filter(None, places))}
