"""Files from the Hugging Face hub."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: str) -> bool:
    """Whether `name` reads as owner/name and is not a local path."""
    return _HUB_ID.fullmatch(name) is not None and not Path(name).exists()


def snapshot(hub_id: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The local folder that holds a model's matching files. Its name is the commit's hash.

    Without a network, or with HF_HUB_OFFLINE=1, the files come from the local cache.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"'{hub_id}' is not a local path, and the Hugging Face hub did not deliver it "
            f"({reason}). Check the name; for a gated model, run `hf auth login` first."
        ) from error
