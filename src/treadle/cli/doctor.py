"""`doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from treadle.cli.output import JsonFlag, show
from treadle.console import note
from treadle.errors import EXIT_FAILED

if TYPE_CHECKING:
    from treadle.doctor.machine import Machine
    from treadle.doctor.trial import Verdict


def doctor(*, json: JsonFlag = False) -> int:
    """Check this machine's install, devices and fast paths. It takes about a minute.

    A tiny model is trained on each fast path, and its loss and gradients are compared with those
    of plain fp32 on the CPU. The exit code is 1 if anything is wrong.
    """
    from treadle.doctor.checkup import try_fast_paths
    from treadle.doctor.machine import describe_machine

    machine = describe_machine()
    note("Training a tiny model on each fast path.")
    verdicts = try_fast_paths()
    problems = machine.problems + [
        f"{each.path} {each.status}: {each.detail}"
        for each in verdicts
        if each.status in ("differs", "fails")
    ]
    result = asdict(machine) | {"paths": [asdict(each) for each in verdicts], "problems": problems}
    ending = [f"PROBLEM  {problem}" for problem in problems] or ["No problem was found."]
    show(result, "\n".join([*_facts(machine), "", *_table(verdicts), "", *ending]), as_json=json)
    return EXIT_FAILED if problems else 0


def _facts(machine: "Machine") -> list[str]:
    free = machine.cache["free_gib"]
    facts = {
        "versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        **machine.devices,
        **{f"{name} compiler": found or "none" for name, found in machine.compilers.items()},
        "cache": machine.cache["path"] + ("" if free is None else f", {free:g} GiB free"),
    }
    return [f"{name:<14}{value}" for name, value in facts.items()]


def _table(verdicts: "list[Verdict]") -> list[str]:
    lines = [f"{'against plain fp32':<32}{'':<13}{'loss':<9}gradients"]
    for each in verdicts:
        found = each.detail
        if each.loss_error is not None:
            found = f"{each.loss_error:<9.1e}{each.gradient_error:.1e}"
        lines.append(f"{each.path:<32}{each.status:<13}{found}")
    return lines
