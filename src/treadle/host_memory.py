"""How much of the host's memory this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup v2, and v1.


def host_memory_bytes(root: Path = Path("/")) -> int:
    """All of it, unless a container or Slurm's `--mem` has set a lower limit."""
    limits: list[int] = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller not in _LIMIT_FILES:
                continue
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                file = root / "sys/fs/cgroup" / controller / level / _LIMIT_FILES[controller]
                with suppress(OSError, ValueError):  # No limit reads "max".
                    limits.append(int(file.read_text()))
    return min(limits)
