"""How an attempt at a run ended. Its `result.json` knows better than any process's exit code."""

from treadle.errors import EXIT_FAILED, EXIT_STOPPED
from treadle.run_folder import Result, RunFolder

_EXIT_CODES = {"finished": 0, "stopped": EXIT_STOPPED}


def exit_code(result: Result) -> int:
    return _EXIT_CODES.get(result.status, EXIT_FAILED)


class NextResult:
    """The result of the next attempt, ignoring earlier ones. Make it before the attempt starts."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._earlier = self._stamp()

    def read(self) -> Result | None:
        return None if self._stamp() == self._earlier else self._folder.read_result()

    def _stamp(self) -> int | None:
        try:
            return self._folder.result.stat().st_mtime_ns
        except FileNotFoundError:
            return None
