"""The errors that treadle raises on purpose, and the exit codes that go with them."""

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class TreadleError(Exception):
    """A failure whose message is meant for the user. The command line shows no traceback."""

    exit_code = EXIT_FAILED


class InputError(TreadleError):
    """Bad input. The message names the file, the key or row, and the remedy."""

    exit_code = EXIT_BAD_INPUT


class RecipeError(InputError):
    """A recipe, campaign or search file that cannot be used as it stands."""


class CheckpointError(TreadleError):
    """A checkpoint that cannot be written, or is damaged."""


class FolderBusyError(InputError):
    """Another living process works in this folder."""
