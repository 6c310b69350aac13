"""Files from the Hugging Face hub."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import InputError, TreadleError

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")
_PASSING = (408, 429, 500, 502, 503, 504)
_ATTEMPTS = 8

T = TypeVar("T")


class HubBusyError(TreadleError):
    """The hub goes on answering with an error that says nothing about what it was asked for."""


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

    def download() -> str:
        folder: str = snapshot_download(
            hub_id, revision=revision, allow_patterns=list(patterns), local_files_only=is_slip
        )
        return folder

    try:
        return Path(retried(download))
    except HubBusyError:
        raise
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


def retried(call: Callable[[], T]) -> T:
    """The result of a call to the hub's clients during which no request ended in a passing error.

    They retry only some of their requests. After others they raise, fall back on an older cached
    commit, or go on as if the file did not exist, so their answers are watched here.
    """
    from huggingface_hub import get_session

    failures: dict[tuple[str, str], Any] = {}

    def watch(answer: Any) -> None:
        request = answer.request.method, str(answer.url)
        failures.pop(request, None)
        if answer.status_code in _PASSING:
            failures[request] = answer

    for _ in range(_ATTEMPTS):
        failures.clear()
        hooks = get_session().event_hooks["response"]
        hooks.append(watch)
        try:
            result = call()
            if not failures:
                return result
        except Exception:
            if not failures:
                raise
        finally:
            hooks.remove(watch)
        _wait_for(answer := next(iter(failures.values())))
    raise _busy(answer)


def raise_if_busy(error: BaseException | None) -> None:
    """Report a passing error as such, in whatever other error a client has wrapped it."""
    while error is not None:
        answer = getattr(error, "response", None)
        if getattr(answer, "status_code", None) in _PASSING:
            raise _busy(answer) from error
        error = error.__cause__ or error.__context__


def _wait_for(answer: Any) -> None:
    """Repeat a request with the client's own back-off, which obeys the hub's rate limits."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

    request = answer.request
    try:
        with http_stream_backoff(
            request.method,
            str(request.url),
            headers=request.headers,
            content=request.content,
            follow_redirects=False,
            timeout=60,
            retry_on_status_codes=_PASSING,
        ):
            pass
    except HfHubHTTPError as error:
        raise _busy(error.response) from error


def _busy(answer: Any) -> HubBusyError:
    return HubBusyError(
        f"The Hugging Face hub keeps answering {answer.status_code} ({answer.reason_phrase}) for "
        f"{answer.url.path}. Repeat the command later: the files that have arrived are kept."
    )


def no_such_folder(name: str) -> str:
    """For a name that could be a hub id, with the nearest that does exist."""
    parent = Path(name).parent
    siblings = [path.name for path in parent.glob("*")]
    close = difflib.get_close_matches(Path(name).name, siblings, n=1)
    return f"There is no folder {name}." + "".join(f" Did you mean {parent / n}?" for n in close)
