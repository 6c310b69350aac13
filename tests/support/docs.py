"""The commands and code blocks of the README and the docs."""

import re
import shlex
from dataclasses import dataclass

from support.paths import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_PIECE = re.compile(r"^```(\w*)\n(.*?)^```|`(treadle [^`]+)`", re.DOTALL | re.MULTILINE)
_LINE = re.compile(r"^(?:\$ )?((?:treadle|\(echo) .*)(\nerror: )?", re.MULTILINE)


@dataclass(frozen=True)
class Piece:
    kind: str
    """`command`, `refused` (with its error), `mention` (inline), `shell`, `yaml` or `python`."""
    text: str

    @property
    def words(self):
        """A command's arguments, up to a pipe or a redirection."""
        return shlex.split(re.split(r" [|>] ", self.text)[0], comments=True)[1:]


def pieces(page):
    """In the page's order."""
    found = []
    for language, block, inline in _PIECE.findall(PAGES[page].read_text(encoding="utf-8")):
        if inline:
            found.append(Piece("mention", " ".join(inline.split())))
        elif language in ("yaml", "python"):
            found.append(Piece(language, block))
        else:
            for line, error in _LINE.findall(block.replace("\\\n", "")):
                kind = "shell" if line[0] == "(" else "refused" if error else "command"
                found.append(Piece(kind, line))
    return found
