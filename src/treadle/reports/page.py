"""Building blocks of a self-contained HTML page.

Every function escapes what it is given unless that is `Html`, so users' text stays text.
"""

import html
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from treadle.ownership import write_output

MISSING = "–"
SUFFIXES = (".html", ".htm")
# Browsers then refuse scripts and every request, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Html(str):
    """Markup that is safe to insert as it is."""

    __slots__ = ()


def as_text(value: object) -> str:
    """A value as a table shows it: 12,345, 3.1416, 1.5e-05, or a dash for nothing."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) or (isinstance(value, float) and 1e4 <= abs(value) < 1e15):
        return f"{value:,.0f}"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def escape(value: object) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(as_text(value)))


def tag(name: str, *children: object, style: str | None = None) -> Html:
    """One element. `style` is a class of style.css."""
    opening = f'{name} class="{html.escape(style)}"' if style else name
    return Html(f"<{opening}>{''.join(map(escape, children))}</{name}>")


def paragraph(*parts: object) -> Html:
    return tag("p", *parts)


def preformatted(*parts: object) -> Html:
    """Text whose spaces and line breaks matter."""
    return tag("pre", "\n", *parts)  # Browsers drop the first line break of a <pre>.


def section(title: str, *parts: object) -> Html:
    """A heading and its content, or nothing when all the parts are empty."""
    return tag("section", tag("h2", title), *parts) if any(parts) else Html()


def folded(summary: str, *parts: object) -> Html:
    """Content that shows after a click."""
    return tag("details", tag("summary", summary), *parts)


def grid(*plots: Html) -> Html:
    """Plots side by side, as many as fit."""
    return tag("div", *plots, style="grid") if any(plots) else Html()


def facts(values: Mapping[str, object]) -> Html:
    """Headline figures, each over its name. Those that are None are left out."""
    shown = ((name, value) for name, value in values.items() if value is not None)
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in shown), style="facts")


def table(
    header: Sequence[object], rows: Iterable[Sequence[object]], *, highlight: Container[int] = ()
) -> Html:
    """A table, or nothing without rows. `highlight` holds the indices of rows to stress."""
    body = list(rows)
    if not body:
        return Html()
    styles = [
        "number" if all(isinstance(cell, int | float | None) for cell in column) else None
        for column in zip(*body, strict=True)
    ]

    def line(kind: str, cells: Sequence[object], style: str | None = None) -> Html:
        pairs = zip(cells, styles, strict=True)
        return tag("tr", *(tag(kind, cell, style=its) for cell, its in pairs), style=style)

    lines = (line("td", row, "best" if i in highlight else None) for i, row in enumerate(body))
    content = tag("table", tag("thead", line("th", header)), tag("tbody", *lines))
    return tag("div", content, style="scroll")


def render_page(title: str, *parts: object) -> str:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    main = tag("main", tag("h1", title), *parts, tag("footer", "Written by treadle"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{style}</style></head><body>{main}</body></html>\n"
    )


def write_page(path: Path, title: str, *parts: object) -> None:
    # A path or a sample may hold half a surrogate pair, which UTF-8 cannot store.
    write_output(path, render_page(title, *parts).encode(errors="replace").decode())
