"""Users' documents as plain text or Markdown, each with its subject."""

import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from treadle.console import warn
from treadle.errors import InputError
from treadle.extras import require
from treadle.tables.cells import cell_text, find_column, text_column
from treadle.tables.formats import DEFAULTS, TABLES, Format, format_of, own_suffix, read_head
from treadle.tables.records import first_records, iter_records
from treadle.tables.remarks import some_of
from treadle.tables.text_files import open_text

MOST_BYTES = 256 << 20
_HTML = (".html", ".htm", ".xhtml")
_PAGE_ASSETS = (".css", ".js", ".svg", ".map", ".download")
_TO_CONVERT = (".doc", ".odt", ".rtf", ".pages", ".epub", ".ppt", ".pptx", ".mht", ".mhtml")
_FRONT_MATTER = re.compile(r"---\n((?:[\w-]+:.*\n)(?:(?>[\w-]+:|[ \t#-]).*\n|\n)*?)---\n")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0-\x08\x0e-\x1f\xad\u200b\ufeff\ud800-\udfff]")
_LIGATURES = re.compile("[\ufb00-\ufb06]")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)([-\u2010\xad]) *\n([^\W\d_]+)")
_DECORATION = re.compile(
    r"<!--.*?-->|!\[[^\]\n]*\](?:\([^)\n]*\)|\[[^\]\n]*\])|\{#[\w-]+\}|\*\*|&nbsp;"
    r"|</?(?:a|b|i|p|br|em|div|img|span|center|strong|picture|source)(?:\s[^<>]*)?/?>",
    re.S,
)
_LINK = re.compile(r"\[([^\]\n]*)\](?:\([^)\n]*\)|\[[^\]\n]*\])")
# Rules, page numbers, and reStructuredText's labels and directives.
_ABOVE_A_TITLE = re.compile(
    r"(?:(?:[^\w\n`]*|[ -]*(?:page )?\d{1,3}(?: of \d+)?[ -]*|\.\. .*(?:\n +\S.*)*)\n)*", re.I
)
_HEAD = 8000


@dataclass(frozen=True)
class Document:
    name: str
    subject: str
    text: str
    file_words: str
    """What tells it from another file of the same subject. A table's row has none."""


def read_documents(files: Iterable[tuple[Path, str]]) -> Iterator[Document]:
    """The documents of each file, under the name that it is given."""
    skipped: list[str] = []
    for path, name in files:
        has_text = False
        for row, title, text in _read(path):
            if re.search(r"\w", text):
                has_text = True
                place, file = (f"{name}:{row}", None) if row else (name, Path(name))
                yield _document(place, title, text, file)
        if not has_text:
            skipped.append(name)
    if skipped:
        warn(f"not studied, since they hold no text of a document: {some_of(skipped)}.")


def _read(path: Path) -> Iterable[tuple[int | None, str, str]]:
    """Each document's row in a table, its title if the format has a place for one, and its text."""
    suffix, head, kind = own_suffix(path), read_head(path), format_of(path)
    if kind is Format.STAND_IN:
        raise InputError(f"{path} is {kind}. Download it, or move it away.")
    if suffix in _TO_CONVERT:
        raise InputError(f"treadle does not read {path}. Save it as .docx, .pdf, .html or text.")
    if suffix == ".pdf" or head.startswith(b"%PDF"):
        return [(None, "", _pdf(path))]
    if suffix == ".docx":
        return [(None, "", _word(path))]
    if kind in TABLES:
        return _rows(path)
    if kind is Format.PROSE and suffix not in _PAGE_ASSETS:
        with open_text(path) as file:
            text = file.read(MOST_BYTES + 1)
        _check_size(path, len(text))
        is_html = suffix in _HTML or re.match(r"\s*<(!doctype html|html\b)", text, re.I)
        return [(None, *_html(text)) if is_html else (None, "", text)]
    return []


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB. Split it.")


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    def has_text(columns: Iterable[str]) -> bool:
        return text_column(list(columns), None) is not None

    if any(has_text(row.values) for row in first_records(path, has_text, DEFAULTS)):
        for row in iter_records(path, has_text):
            if (column := text_column(row.values, None)) is None:
                raise InputError(f"{row.place} has no field 'text', unlike the rows before it.")
            title = row.values.get(find_column(row.values, "title", "subject") or "")
            yield row.number, cell_text(title), cell_text(row.values[column])


def _html(markup: str) -> tuple[str, str]:
    require("markdownify", extra="documents", purpose="Reading HTML")
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(markup, "html.parser")
    title = page.title.get_text() if page.title else ""
    furniture = "title, script, style, noscript, template, svg, nav, [hidden]"
    for element in page.select(f"{furniture}, body > footer"):
        element.extract()
    content = mains[0] if len(mains := page("main")) == 1 else page
    converter = MarkdownConverter(
        heading_style="atx",
        strip=["a", "img", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        sup_symbol="<sup>",
        sub_symbol="<sub>",
        wrap=True,
        wrap_width=None,
    )
    # A page's title often has the site's name too.
    headings = (one.get_text().strip() for one in content("h1"))  # A logo's is empty.
    return next(filter(None, headings), title), converter.convert_soup(content)


def _word(path: Path) -> str:
    require("mammoth", extra="documents", purpose="Reading Word files")
    import mammoth

    try:
        with zipfile.ZipFile(path) as archive:
            parts = (one for one in archive.infolist() if "/media/" not in one.filename)
            unpacked = sum(one.file_size for one in parts)
        _check_size(path, unpacked)
        with path.open("rb") as file:
            converted = mammoth.convert_to_html(
                file,
                style_map="p[style-name='Title'] => h1:fresh",
                convert_image=lambda _: [],
                include_embedded_style_map=False,
            )
    except InputError:
        raise
    except Exception as error:  # A damaged file raises whatever the parser meets first.
        raise InputError(
            f"{path} is damaged, has a password or is no Word file: {error}"
        ) from error
    return _html(converted.value)[1]


def _pdf(path: Path) -> str:
    require("pypdf", extra="documents", purpose="Reading PDF files")
    import pypdf

    _check_size(path, path.stat().st_size)
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(path).pages]
    except Exception as error:
        raise InputError(f"{path} is damaged, has a password or is no PDF: {error}") from error
    blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise InputError(f"{path} holds no text. If it is a scan, run OCR on it first.")
    if blank:
        warn(f"{path} has no text on page {some_of(blank)}. Scanned pages need OCR first.")
    return _unhyphenated("\n\n".join(pages))


def _unhyphenated(text: str) -> str:
    """Words that a line's end broke. One that is hyphenated elsewhere too keeps its hyphen."""
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", text.lower()))

    def joined(found: re.Match[str]) -> str:
        start, hyphen, end = found.groups()
        is_one = start[-1].islower() and end.islower() and f"{start}-{end}".lower() not in compounds
        return start + ("" if is_one else hyphen) + end

    return _BROKEN_WORD.sub(joined, text)


def _document(name: str, title: str, text: str, file: Path | None) -> Document:
    text = _tidy(text)
    if front := _FRONT_MATTER.match(text):
        stated = re.search(r"^title:(.*)", front[1], re.M)
        title = title or (stated[1].strip(" \"'") if stated else "")
        text = text[front.end() :].strip()
    head, stem = _undecorated(text), _words(file.stem) if file else ""
    words = stem if re.search(r"[^\W\d]{3} ?[^\W\d]", stem) else ""
    subject = _undecorated(_tidy(title)) or _first_line(head) or words or _opening(head or text)
    file_words = _words(str(file.parent / file.stem)) if file else ""
    return Document(name, " ".join(subject.split())[:200], text, file_words)


def _words(name: str) -> str:
    return re.sub(r"[_/-]+", " ", _tidy(name)).strip()


def _undecorated(text: str) -> str:
    """The start of `text`, without the badges, comments and markup around a title."""
    head = _LINK.sub(r"\1", _DECORATION.sub("", text[:_HEAD]))
    head = re.sub(r"<h[1-6]\b[^<>]*>([^<]*)</h[1-6]>", _as_heading, head)
    return _ABOVE_A_TITLE.sub("", head, count=1).strip()


def _as_heading(found: re.Match[str]) -> str:
    return f"\n# {' '.join(found[1].split())}\n"


def _tidy(text: str) -> str:
    text = _LIGATURES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).replace("\xa0", " ")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, text.splitlines()))).strip()


def _opening(text: str) -> str:
    """For a row, or a file such as doc7.txt: the first words usually name the subject."""
    return " ".join(re.split(r"[.!?]\s|[。\n]", text[:80])[0].split()[:8]).rstrip(".")


def _first_line(text: str) -> str:
    """The first line, if it is a heading and not the start of a sentence."""
    line, _, rest = text.partition("\n")
    if heading := re.match(r"#{1,6} +(.+)", line):
        return heading[1].rstrip("# ")
    if line.startswith(("```", "~~~", "|")):  # Code, or a table.
        return ""
    stands_alone = re.match(r"\n|===|---", rest) or (len(line) <= 50 and not rest[:1].islower())
    is_title = rest and len(line) <= 100 and re.search(r"\w", line) and line[-1] not in ".,;:。"
    return line.strip("*_ ") if is_title and stands_alone else ""
