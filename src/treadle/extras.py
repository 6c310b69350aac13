"""Optional dependencies, which are imported when they are first used."""

import importlib.util

from treadle.errors import InputError


def require(module: str, *, extra: str, purpose: str) -> None:
    """Refuse with the install command unless the top-level `module` can be imported."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs the package '{module}', which is not installed. "
            f'In a clone of treadle, run: pip install ".[{extra}]"'
        )
