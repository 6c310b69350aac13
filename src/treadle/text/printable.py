"""Text from a file or a model, made safe for the terminal."""

import re
import sys


def printable(text: str) -> str:
    """`text` with escapes for control characters, and for what standard output cannot encode."""
    shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
