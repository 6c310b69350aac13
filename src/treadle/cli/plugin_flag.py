"""`--plugin`, for the commands that build or load a model."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

PluginFlag = Annotated[
    tuple[Path, ...],
    Parameter(
        name="--plugin",
        negative="",
        show_default=False,
        help="A Python file to run, which offers names to recipes and models. May be repeated.",
    ),
]
