"""`doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from treadle.cli.output import JsonFlag, show
from treadle.errors import EXIT_FAILED

if TYPE_CHECKING:
    from treadle.doctor.machine import Machine
    from treadle.doctor.trial import Verdict


def doctor(*, json: JsonFlag = False) -> int:
    """Check this machine's install, devices and fast paths. It takes about a minute.

    A tiny model is trained on each fast path, and its loss and gradients are compared with those
    of plain fp32 on the CPU, and so is what it generates. The exit code is 1 if anything is wrong.
    """
    from treadle.doctor.checkup import try_fast_paths
    from treadle.doctor.machine import describe_machine

    def tell(line: str) -> None:  # At once, so that a check that is cut short still says something.
        if not json:
            print(line, flush=True)

    machine, verdicts = describe_machine(), []
    tell(_facts(machine))
    tell(f"\n{'error against plain fp32':<45}{'loss':<9}gradients")
    for verdict in try_fast_paths():
        verdicts.append(verdict)
        tell(_row(verdict))
    problems = machine.problems + [
        f"{each.path} {each.status}: {each.detail}"
        for each in verdicts
        if each.status in ("differs", "fails")
    ]
    result = asdict(machine) | {"paths": [asdict(each) for each in verdicts], "problems": problems}
    ending = [f"PROBLEM  {problem}" for problem in problems] or ["No problem was found."]
    show(result, "\n".join(["", *ending]), as_json=json)
    return EXIT_FAILED if problems else 0


def _facts(machine: "Machine") -> str:
    free = machine.cache["free_gib"]
    facts = {
        "versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        **machine.devices,
        **{f"{name} compiler": found or "none" for name, found in machine.compilers.items()},
        "cache": machine.cache["path"] + ("" if free is None else f", {free:g} GiB free"),
    }
    return "\n".join(f"{name:<14}{value}" for name, value in facts.items())


def _row(verdict: "Verdict") -> str:
    found = verdict.detail
    if verdict.loss_error is not None:
        found = f"{verdict.loss_error:.1e}"
    if verdict.gradient_error is not None:
        found = f"{found:<9}{verdict.gradient_error:.1e}"
    return f"{verdict.path:<32}{verdict.status:<13}{found}"
