"""The paths that another trainer's file names."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from treadle.data.inputs import expand_paths
from treadle.errors import InputError
from treadle.hub import is_hub_id

_URL = re.compile(r"\w+://")
_LONGEST_LIST = 12


@dataclass
class Places:
    folder: Path
    """That of the file."""
    moves: Mapping[str, str]
    """From the start of a path in the file to what stands for it here."""
    used_moves: set[str] = field(default_factory=set)
    unreachable: set[str] = field(default_factory=set)
    """The buckets, hosts and environment variables that paths start with."""

    def path(self, name: str) -> str:
        """An absolute path. A relative one lies beside the file, or else in the working folder."""
        for old in sorted(self.moves, key=len, reverse=True):
            start, rest = old.rstrip("/") + "/", name + "/"
            if rest.startswith(start):
                self.used_moves.add(old)
                return _absolute(Path.cwd(), f"{self.moves[old]}/{rest.removeprefix(start)}")
        if remote := re.match(r"\w+://[^/]*|\$\w+", name):
            self.unreachable.add(remote[0])
            name = _URL.sub("", name, count=1)
        beside, here = _absolute(self.folder, name), _absolute(Path.cwd(), name)
        return here if not _is_there(beside) and _is_there(here) else beside

    def path_or_hub_id(self, name: str) -> str:
        path = self.path(name)
        is_moved = any(f"{name}/".startswith(old.rstrip("/") + "/") for old in self.moves)
        is_file = name.endswith((".json", ".jsonl", ".csv", ".parquet", ".model", ".tiktoken"))
        return path if is_moved or is_file or _is_there(path) or not is_hub_id(name) else name


def _absolute(folder: Path, name: str) -> str:
    return os.path.abspath(folder / os.path.expanduser(name))  # noqa: PTH100, PTH111


def _is_there(path: str) -> bool:
    """Whether a path exists, or for a glob its folder."""
    literal = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
    return os.path.exists(literal)  # noqa: PTH110 (Path.exists raises on a name that is too long.)


def entries(folder: str) -> list[Path]:
    """What a folder holds, if it is at hand."""
    with suppress(OSError):
        return sorted(Path(folder).iterdir())
    return []


def as_glob(paths: Sequence[str]) -> str | None:
    """One pattern for a long and regular list, unless the files at hand show that it is wrong."""
    split = [path.split("/") for path in paths]
    if len(paths) <= _LONGEST_LIST or len(set(map(len, split))) > 1:
        return None
    levels = [sorted(set(names)) for names in zip(*split, strict=True)]
    if math.prod(map(len, levels)) != len(paths) or re.search(r"[][*?]", "".join(paths)):
        return None
    pattern = "/".join(map(_name_pattern, levels))
    with suppress(InputError, OSError):
        if set(map(str, expand_paths([pattern]))) != set(paths):
            return None
    return pattern


def _name_pattern(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    start = _shared_start(names)
    return f"{start}*{_shared_start([name[len(start) :][::-1] for name in names])[::-1]}"


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071 (Letters are meant, not folders.)
