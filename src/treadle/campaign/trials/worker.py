"""Training the trials that a driver has requested, and leaving their receipts."""

import functools
import importlib
import os
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from treadle.campaign.trials.attempts import History
from treadle.campaign.trials.folder import (
    Branch,
    CampaignFolder,
    Receipt,
    read_record,
    write_record,
)
from treadle.campaign.trials.trial import carried
from treadle.checkpoint.manifest import RunState
from treadle.checkpoint.reader import open_checkpoint
from treadle.errors import EXIT_FAILED, EXIT_STOPPED, TreadleError
from treadle.files import file_sha256, json_sha256
from treadle.launch.frozen_code import code_sha256
from treadle.launch.local import train_here
from treadle.launch.slurm.ranks import rank_variables
from treadle.locks import folder_lock
from treadle.recipe.overrides import flatten
from treadle.recipe.schema import Recipe, is_under, keys_with
from treadle.run_folder import Result
from treadle.sections.marks import Role

_NOT_COMPILED = keys_with(Role.NOT_COMPILED)
_own_code = functools.cache(code_sha256)


def serve(folder: CampaignFolder) -> int:
    """Train each trial named on standard input, and answer with a line on standard output."""
    replies = os.dup(sys.stdout.fileno())
    import torch

    importlib.import_module("treadle.training.run")  # While another worker runs the pilot.
    compiled_for = None
    for line in sys.stdin:
        name = line.rstrip("\n")
        with folder.log(name, _attempt(folder, name)).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        # The compiler adapts to the shapes it has met, so it may remember only equal ones.
        keys = flatten(read_record(folder.request(name))["recipe"])
        compiled_part = {k: v for k, v in keys.items() if not is_under(k, _NOT_COMPILED)}
        if compiled_for not in (None, compiled_part):
            torch.compiler.reset()
        compiled_for = compiled_part
        # A failure may leave the device unusable, so the next trial gets a new process.
        if code := work(folder, name):
            return code
        os.write(replies, b"\n")
    return 0


def work(folder: CampaignFolder, name: str) -> int:
    """Carry out a trial's open attempt, as one of its processes. Returns an exit code."""
    os.environ.update(rank_variables(os.environ))
    outcome = folder.outcome(name, _attempt(folder, name))
    leads = os.environ.get("RANK", "0") == "0"
    with folder_lock(folder.job(name), wait=True) if leads else nullcontext():
        if leads:
            outcome.unlink(missing_ok=True)  # From before a requeue.
        failure_code = 0
        try:
            status, reason = _train(folder, name, leads)
        except KeyboardInterrupt:
            status, reason = "stopped", "a signal came before the first step"
        except Exception as error:
            expected = isinstance(error, TreadleError)
            status, reason = "failed", str(error) if expected else repr(error)
            failure_code = getattr(error, "exit_code", EXIT_FAILED)  # Bad input is not requeued.
            print(f"error: {error}" if expected else traceback.format_exc(), file=sys.stderr)
        if leads:
            write_record(outcome, {"status": status, "reason": reason})
    if status == "failed":
        return failure_code or EXIT_FAILED
    return EXIT_STOPPED if status == "stopped" and leads else 0  # Others must not cut rank 0 short.


def _attempt(folder: CampaignFolder, name: str) -> int:
    return len(History.load(folder, name).attempts)


def _train(folder: CampaignFolder, name: str, leads: bool) -> tuple[str, str | None]:
    folder.refresh(name)
    if folder.receipt(name).exists():
        return folder.read_receipt(name).status, None
    request = read_record(folder.request(name))
    parent = Branch(**request["parent"]) if request["parent"] else None
    if parent:
        folder.refresh(parent.run)
    checkpoint = folder.run(parent.run).checkpoint(parent.step) if parent else None
    recipe = Recipe.from_dict(request["recipe"])
    _, carried_tokens = carried(recipe)
    result = train_here(recipe, folder.run(name).path, continue_from=checkpoint)
    if leads and result.status in ("finished", "diverged"):
        folder.write_receipt(_receipt(folder, name, result, parent, carried_tokens))
    return result.status, result.reason


def _receipt(
    folder: CampaignFolder, name: str, result: Result, parent: Branch | None, carried_tokens: int
) -> Receipt:
    run = folder.run(name)
    link = None
    inherited = RunState(tokens=carried_tokens)
    if parent:
        source = folder.run(parent.run)
        checksum = json_sha256(folder.read_receipt(parent.run).checkpoint_files(parent.step))
        link = {"run": parent.run, "step": parent.step, "sha256": checksum}
        inherited = open_checkpoint(source.checkpoint(parent.step)).manifest.state
    return Receipt(
        name=name,
        status="finished" if result.status == "finished" else "diverged",
        val_loss=result.val_loss,
        steps=result.steps,
        tokens=result.tokens - carried_tokens,
        tokens_trained=result.tokens - inherited.tokens,
        train_seconds=result.train_seconds - inherited.train_seconds,
        identity=result.identity | {"code": _own_code()},
        parent=link,
        checkpoint_steps=run.checkpoint_steps(),
        files=_checksums(run.path),
    )


def _checksums(root: Path) -> dict[str, dict[str, Any]]:
    files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*"))}
    return {
        name: {"sha256": file_sha256(path), "bytes": path.stat().st_size}
        for name, path in files.items()
        if path.is_file() and "/." not in f"/{name}"
    }
