"""Optional dependencies, which are imported when they are first used."""

import importlib.metadata
import importlib.util
import re
import shlex
from contextlib import suppress
from itertools import accumulate

from treadle.errors import InputError


def require(module: str, *, extra: str, purpose: str) -> None:
    """Refuse with the install command unless `module` can be imported."""
    parents = accumulate(module.split("."), "{}.{}".format)
    if any(importlib.util.find_spec(name) is None for name in parents):
        raise InputError(
            f"{purpose} needs the package '{module}', which is not installed. "
            f"Run: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """It names the extra's packages, so that it works wherever treadle was installed from."""
    with suppress(importlib.metadata.PackageNotFoundError):
        listed = (line.partition(";") for line in importlib.metadata.requires("treadle") or ())
        marker = rf"""extra == ['"]{re.escape(extra)}['"]"""
        if packages := [name.strip() for name, _, when in listed if re.search(marker, when)]:
            return f"pip install {shlex.join(packages)}"
    return f'pip install ".[{extra}]" in a clone of treadle'
