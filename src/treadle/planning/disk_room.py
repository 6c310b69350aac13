"""Finding out before the first step that a checkpoint cannot be written."""

import errno
import os
import shutil

from treadle.console import warn
from treadle.errors import CheckpointError
from treadle.planning.memory import GIB, checkpoint_bytes
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder


def check_room(folder: RunFolder, recipe: Recipe, rank: int) -> None:
    size = checkpoint_bytes(recipe)
    probe = folder.checkpoints / f".probe-{rank}"
    try:
        folder.checkpoints.mkdir(exist_ok=True)
        free = shutil.disk_usage(folder.checkpoints).free
        if rank == 0 and free < size:
            raise OSError(errno.ENOSPC, f"only {free / GIB:.3g} GiB are free")
        with probe.open("wb", buffering=0) as file:
            file.write(b"probe")
            _reserve(file.fileno(), size if rank == 0 else 1)
            os.fsync(file.fileno())
    except OSError as error:
        raise CheckpointError(
            f"A checkpoint of {size / GIB:.3g} GiB cannot be written in {folder.checkpoints}: "
            f"{error.strerror}. Make room, or choose another folder."
        ) from error
    finally:
        if probe.exists():
            probe.unlink()
    still_to_write = recipe.checkpoint.keep + 1 - len(folder.checkpoint_steps())
    if free < still_to_write * size:
        warn(
            f"{free / GIB:.3g} GiB are free, which is too little for all the checkpoints to be kept"
        )


def _reserve(descriptor: int, size: int) -> None:
    """Free space says nothing of quotas and limits. Where this must write, a GiB has to do."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, min(size, GIB))
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
