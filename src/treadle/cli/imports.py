"""`treadle import`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treadle.cli.output import JsonFlag, show
from treadle.importers import convert
from treadle.reports.tables import text_table

_Switch = Annotated[bool, Parameter(negative="")]


def import_file(
    file: Path,
    /,
    *overrides: str,
    out: Path,
    explain: _Switch = False,
    overwrite: _Switch = False,
    json: JsonFlag = False,
) -> None:
    """Translate another trainer's file into a recipe, a mixture search or campaigns.

    Parameters
    ----------
    file
        A config of lingua, amaia or OLMo, fine-tuning arguments, a CLIMB candidate list or a
        campaign record, as it was saved or pasted.
    overrides
        Changes to the result, as KEY=VALUE with treadle's keys. relocate=OLD=NEW changes the start
        of the file's paths, and waive=KEY,KEY accepts keys that are unsupported.
    out
        The YAML file to write, or a folder.
    explain
        List what became of each key.
    overwrite
        Replace files that exist and differ.
    """
    result = convert.import_file(file, out, overrides, overwrite=overwrite)
    counts = Counter(one.status.replace("_", " ") for one in result.keys)
    tally = ", ".join(f"{status} {count}" for status, count in counts.items())
    rows = [(one.key, one.status.replace("_", " "), one.detail) for one in result.keys]
    lines = [
        f"Read {file} as {result.format}. Keys: {tally}.",
        text_table(["key", "outcome", "into, or why"], rows) if explain else "",
        *(f"waived: {one.key}: {one.detail}" for one in result.keys if one.status == "waived"),
        *(f"note: {text}" for text in result.notes),
        *map(_describe, result.outputs),
    ]
    show(asdict(result), "\n".join(filter(None, lines)), as_json=json)


def _describe(output: convert.ImportedFile) -> str:
    if output.kind == "recipe":
        return f"Recipe: {output.path}"
    if output.kind == "campaign":
        return f"Campaign: {output.path}, with {output.rows} recorded runs in {output.table}"
    length = f" of {output.tokens:,} tokens" if output.tokens else ""
    return f"Search: {output.path}, with {output.rows} candidates{length} in {output.table}"
