"""What the commands share: the `--json` flag and printing a result."""

from typing import Annotated, Any

from cyclopts import Parameter

from treadle.files import to_json

JsonFlag = Annotated[
    bool, Parameter(name="--json", negative="", help="Print the result as one JSON object.")
]


def show(result: dict[str, Any], text: str, *, as_json: bool) -> None:
    """Print a command's result: `text` for people, or `result` for programs."""
    print(to_json(result) if as_json else text)
