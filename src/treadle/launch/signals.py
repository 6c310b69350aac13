"""The signals that ask a run to save and stop, in the processes around the run."""

from treadle.training.stopping import handling as handling


def interrupt(_number: int) -> None:
    """A handler that treats every such signal as Ctrl-C."""
    raise KeyboardInterrupt
