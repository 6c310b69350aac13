"""A study's result, for the terminal and as a page."""

import heapq
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.files import json_sha256
from treadle.reports.page import facts, folded, paragraph, preformatted, section, table, write_page
from treadle.reports.tables import text_table
from treadle.study.folder import StudyFolder
from treadle.study.material import COUNTS
from treadle.study.recall import Exam

_SAMPLES, _ANSWERS = 3, 20
_MODEL_WRITTEN = (
    "The questions are model-written, and nobody has checked them. They favour the method "
    "'questions', whose material resembles them."
)
Table = tuple[list[str], list[list[object]]]


def describe(result: Mapping[str, Any]) -> str:
    parts = [text_table(*_material_table(result))]
    if "report" not in result:
        return "\n\n".join([*parts, f"Material: {result['out'] / 'material'}"])
    parts += [text_table(*_recall_table(result)), _about_the_quiz(result)]
    models = (f"Model ({name}): {one['model']}" for name, one in result["methods"].items())
    return "\n\n".join([*parts, "\n".join([*models, f"Report: {result['report']}"])])


def write_report(folder: StudyFolder, result: Mapping[str, Any], exams: Mapping[str, Exam]) -> None:
    headline = {key: result[key] for key in ("documents", "passages", "document_tokens")}
    method = (
        "A question counts as recalled if the reply contains the right answer, or in multiple "
        "choice if that is likeliest per character. The interval and the gain's standard error "
        "are over questions, and leave out how runs differ by seed. 'answer NLL' is the right "
        f"answer's loss in nats. The general loss is per token of {result['general_text']}."
    )
    write_page(
        folder.report,
        f"Study: {folder.path.name}",
        facts({key.replace("_", " "): value for key, value in headline.items()}),
        paragraph(f"Learner: {result['learner']}. Writer: {result['writer'] or 'none'}."),
        section(
            "Recall",
            table(*_recall_table(result)),
            paragraph(_about_the_quiz(result)),
            paragraph(method),
        ),
        section("Material", table(*_material_table(result))),
        section("Samples", *(_samples(m, folder.material(m)) for m in result["methods"])),
        section("Answers", _answers(exams)),
    )


def _about_the_quiz(result: Mapping[str, Any]) -> str:
    quiz = result["quiz"]
    if not quiz["questions"]:
        return "Recall was not scored: the writer gave no usable question. Give a --quiz."
    origin = _MODEL_WRITTEN if quiz["model_written"] else "The writer never saw them."
    return f"Recall is on the {quiz['questions']:,} questions of {quiz['path']}. {origin}"


def _material_table(result: Mapping[str, Any]) -> Table:
    rows = [[name, *(one[key] for key in COUNTS)] for name, one in result["methods"].items()]
    return ["method", *(key.replace("_", " ") for key in COUNTS)], rows


def _recall_table(result: Mapping[str, Any]) -> Table:
    header = ["model", "tokens trained", "recall", "95% interval", "gain", "answer NLL"]
    scored = {"before": result["before"], "document in the prompt": result["with_document"]}
    rows: list[list[object]] = []
    for name, one in (scored | result["methods"]).items():
        recall, interval, error = (
            one.get("recall"),
            one.get("recall_interval"),
            one.get("gain_stderr"),
        )
        rows.append(
            [
                name if one.get("status") != "diverged" else f"{name} (diverged)",
                one.get("trained_tokens"),
                None if recall is None else f"{recall:.1%}",
                interval and f"{interval[0]:.1%} to {interval[1]:.1%}",
                None if error is None else f"{100 * one['gain']:+.1f} ± {100 * error:.1f}",
                one.get("answer_nll"),
                one.get("general_loss"),
            ]
        )
    return [*header, "general loss"], rows


def _samples(method: str, path: Path) -> object:
    with path.open(encoding="utf-8") as file:
        rows = map(json.loads, heapq.nsmallest(_SAMPLES, file, key=json_sha256))
    parts = (
        part
        for row in rows
        for part in (
            paragraph(row["document"], f": {row['strategy']}" if row["strategy"] else ""),
            preformatted(row["text"]),
        )
    )
    return folded(method, *parts)


def _answers(exams: Mapping[str, Exam]) -> object:
    """The first questions, with each model's reply."""

    def reply(row: Mapping[str, Any]) -> object:
        return row["choices"][row["chosen"]] if "choices" in row else row["answer"]

    rows = [
        [first["question"], first["right"], *map(reply, (first, *others))]
        for first, *others in zip(*(e.answers[:_ANSWERS] for e in exams.values()), strict=True)
    ]
    return table(["question", "right answer", *exams], rows)
