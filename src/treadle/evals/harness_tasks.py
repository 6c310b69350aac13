"""Finding lm-eval's tasks."""

import difflib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from typing import Any

from treadle.errors import InputError


@cache
def task_manager() -> Any:
    """lm-eval's index of tasks. Reading its thousands of files takes seconds, so it is cached."""
    from lm_eval.tasks import TaskManager

    return TaskManager()


def load_harness_tasks(name: str, built_in: Sequence[str], if_unknown: str) -> dict[str, Any]:
    """The tasks that a task, group or tag stands for, with their data downloaded."""
    manager = task_manager()
    if name not in manager.all_tasks:
        near = difflib.get_close_matches(name, [*built_in, *manager.all_tasks], n=1)
        raise InputError(if_unknown + "".join(f" Did you mean '{other}'?" for other in near))
    try:
        with redirect_stdout(sys.stderr):
            parts = dict(manager.load([name])["tasks"])
    except Exception as error:  # From the hub's client, `datasets`, or the task's own code.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"lm-eval could not load its task '{name}' ({reason}). It needs the task's dataset "
            "from the Hugging Face hub, or from its cache."
        ) from error
    for part, task in parts.items():
        settings = task.config.generation_kwargs or {}
        samples = settings.get("do_sample") and settings.get("temperature", 1)
        if samples or getattr(task, "UNSAFE_CODE", False):
            raise InputError(
                f"The lm-eval task {part} {'samples its answers' if samples else 'runs code'}, "
                "which treadle's evaluation never does. Export the model, and run lm-eval on that."
            )
    return parts
