"""What `treadle inspect` prints for people."""

from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from treadle.data.examples.inspection import ExampleInspection
from treadle.data.examples.source import plain_note
from treadle.data.inspection import Inspection
from treadle.tables.records import RowLocation
from treadle.text.printable import printable

_SHOWN_CHARACTERS, _SHOWN_IDS, _MOST_LISTED = 600, 24, 20


def describe_text(found: Inspection) -> str:
    figures = {found.unit: found.count} | found.figures
    lines = [
        f"{key.replace('_', ' ')}: {f'{value:,}' if isinstance(value, int) else value}"
        for key, value in figures.items()
        if value is not None
    ]
    for number, sample in enumerate(found.samples):
        text = sample if isinstance(sample, str) else " ".join(map(str, sample))
        shown = text[:_SHOWN_CHARACTERS] + (" ..." if len(text) > _SHOWN_CHARACTERS else "")
        lines += ["", f"--- {number + 1}", printable(shown)]
        if found.ids:
            ids = found.ids[number]
            lines.append(
                f"ids: {' '.join(map(str, ids[:_SHOWN_IDS]))}{' ...' * (len(ids) > _SHOWN_IDS)}"
            )
    return "\n".join(lines)


def print_examples(found: ExampleInspection) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color
    before, after = ("", "") if has_colour else ("[[", "]]")
    origin, examples = found.reading.origin, found.reading.examples

    def say(text: str, style: str = "", end: str = "\n") -> None:
        console.print(Text(printable(text), style), end=end)

    say(f"{len(examples):,} {'pairs' if found.has_pairs else 'examples'} in {origin}", "bold")
    for columns in found.columns():
        say("Columns: " + ", ".join(f"{part} = {name}" for part, name in columns.items()))
    if unused := found.unused():
        say(f"Not used: {', '.join(unused)}")
    if note := plain_note(examples):
        say(f"Note: {note}")
    if found.tokens:
        say("{total:,} tokens, {trained:,} trained; at most {longest:,}".format(**found.tokens))
    else:
        say("Add --model MODEL to see its template and tokens, and to find overlong rows.")
    say(f"Trained tokens are {'green' if has_colour else 'in [[double brackets]]'}.")
    for example, rows in zip(examples, found.shown, strict=False):
        for number, parts in enumerate(rows, 1):
            which = f", sequence {number} of {len(rows)}" if len(rows) > 1 else ""
            if example.rejected:
                which = ", chosen" if number == 1 else ", rejected"
            say(f"\n--- {_name([example.place], origin)}{which}", "bold")
            for text, trained in parts:
                if trained:
                    say(before + text + after, "green", end="")
                else:
                    say(text, end="")
            say("")
    say("")
    for kind, findings in found.findings.items():
        say(f"{kind.capitalize()}: {len(findings) or 'none'}", "bold")
        for finding in findings[:_MOST_LISTED]:
            say(f"  {_name(finding.places, origin)}: {finding.reason}")
        if len(findings) > _MOST_LISTED:
            say(f"  and {len(findings) - _MOST_LISTED:,} more, which --json lists")


def _name(places: list[RowLocation], usual_origin: str) -> str:
    names = []
    for origin, group in groupby(places[:_MOST_LISTED], lambda place: place.origin):
        numbers = [str(place.number) for place in group]
        file = "" if origin == usual_origin else f"{Path(origin).name}, "
        names.append(f"{file}{places[0].unit}{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
    return "; ".join(names) + (", ..." if len(places) > _MOST_LISTED else "")
