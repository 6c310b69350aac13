"""What a run says about its data before it trains."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from treadle.data.rows import Source
from treadle.data.tokens.token_source import Text, TokenSource
from treadle.recipe.data import SourceSpec
from treadle.tables.remarks import some_of

_MOST_REMARKS = 20


def describe_text(spec: SourceSpec, text: Text, holds: str) -> str:
    if holds == "tokens":
        return f"{text.tokens:,} tokens from {_place(spec, [file.path for file in text.files])}"
    manifest = text.files[0].manifest
    documents = _counted(manifest.totals()["documents"] if manifest else 0, "document")
    return f"{documents} of {text.tokens:,} tokens from {_place(spec, text.origins)}"


def describe_examples(
    spec: SourceSpec, files: Sequence[Path], parts: Sequence[Source | None]
) -> str:
    rows = sum(len(part) for part in parts if part)
    unit = {"pairs": "pair", "prompts": "prompt"}.get(spec.kind, "example")
    return f"{_counted(rows, unit)} from {_place(spec, files)}"


def describe_held_out(part: Source | None) -> str:
    if part is None:
        return ""
    count = part.token_count if isinstance(part, TokenSource) else len(part)
    return f", {count:,} of them held out"


def first_lines(remarks: Iterable[str]) -> list[str]:
    lines = list(remarks)
    more = len(lines) - _MOST_REMARKS
    return (
        [*lines[:_MOST_REMARKS], f"`treadle inspect` shows {more:,} more."] if more > 0 else lines
    )


def _place(spec: SourceSpec, files: Sequence[Path]) -> str:
    if spec.hub:
        config = f"{spec.config}, " if spec.config else ""
        return f"{spec.hub} ({config}{spec.split or 'train'})"
    if len(files) == 1:
        return str(files[0])
    names = some_of((path.name for path in files), 3)
    return f"{len(files):,} files in {some_of(spec.paths, 3)} ({names})"


def _counted(count: int, unit: str) -> str:
    return f"1 {unit}" if count == 1 else f"{count:,} {unit}s"
