"""Files from the Hugging Face hub."""

import difflib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")


def is_hub_id(name: str) -> bool:
    """Whether `name` reads as owner/name and is not a local path."""
    return HUB_ID.fullmatch(name) is not None and not os.path.lexists(name)


def snapshot(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The local folder that holds a model's matching files. Its name is the commit's hash.

    Without a network, or with HF_HUB_OFFLINE=1, the files come from the local cache.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    # Beside a folder `runs`, `runs/nope` is a slip, and must not fetch a stranger's model.
    is_slip = Path(hub_id).parent.is_dir()
    try:
        folder = snapshot_download(
            hub_id, revision=revision, allow_patterns=list(patterns), local_files_only=is_slip
        )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        if is_slip:
            raise InputError(
                f"{no_such_folder(hub_id)} If the hub's model of that name is meant, run "
                f"`hf download {hub_id}` first."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"There is no folder {hub_id}, and the Hugging Face hub did not deliver a model of "
            f"that name ({reason}). Check the name; for a gated model, run `hf auth login` first."
        ) from error
    return Path(folder)


def no_such_folder(name: str) -> str:
    """For a name that could be a hub id, with the nearest that does exist."""
    parent = Path(name).parent
    siblings = [path.name for path in parent.glob("*")]
    close = difflib.get_close_matches(Path(name).name, siblings, n=1)
    return f"There is no folder {name}." + "".join(f" Did you mean {parent / n}?" for n in close)
