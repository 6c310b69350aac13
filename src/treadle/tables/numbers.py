"""Numbers in users' tables of results, as spreadsheets of any language write them."""

import re
import unicodedata

from treadle.tables.cells import cell_text

_DECIMAL_COMMA = re.compile(r"[-+]?((0,\d+|\d+,(\d{1,2}|\d{4,}))%?|\d+,\d+e[-+]?\d+)")


def number_text(cell: object) -> str:
    """A number's text in lower case, with ASCII digits and signs."""
    return unicodedata.normalize("NFKC", cell_text(cell)).replace("−", "-").strip().lower()


def has_decimal_comma(text: str) -> bool:
    """Whether `number_text` has a comma that cannot be separating thousands."""
    return _DECIMAL_COMMA.fullmatch(text) is not None
