"""Worker processes on this machine, each of which trains one trial after another."""

import os
import select
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from treadle.campaign.trials.folder import CampaignFolder
from treadle.devices.listing import visible_gpus
from treadle.launch.frozen_code import frozen_command, frozen_plugin_flags
from treadle.launch.processes import core_count

_CORES_FOR_A_JOB = 4
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}  # The driver has fetched it all.
Process = subprocess.Popen[bytes]


def default_jobs() -> int:
    return len(visible_gpus()) or max(1, core_count() // _CORES_FOR_A_JOB)


class LocalWorkers:
    """A worker that loses its driver finishes its trial, and then ends."""

    def __init__(self, folder: CampaignFolder, code: Path, slots: int) -> None:
        self._command = [*frozen_command(code), "campaign", "work", str(folder.path)]
        self._command += frozen_plugin_flags(code)
        self._gpus = visible_gpus()
        self._processes: dict[int, Process] = {}
        # Inside an allocation, a worker must not take itself for one of srun's ranks.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_STEP_")}
        threads = max(1, core_count() // slots)
        if (most := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            threads = min(threads, max(1, int(most)))
        self._environment = inherited | _OFFLINE | {"OMP_NUM_THREADS": str(threads)}

    def ready(self, slot: int) -> Process:
        """The slot's worker, started if need be."""
        if slot in self._processes and self._processes[slot].poll() is not None:
            self.retire(slot)
        if slot not in self._processes:
            gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[slot % len(self._gpus)]} if self._gpus else {}
            self._processes[slot] = subprocess.Popen(
                self._command,
                env=self._environment | gpu,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches only the driver, which asks for a save.
            )
        return self._processes[slot]

    def assign(self, slot: int, name: str) -> None:
        pipe = self._processes[slot].stdin
        assert pipe is not None
        with suppress(BrokenPipeError):  # The driver will find the attempt lost.
            pipe.write(f"{name}\n".encode())

    def wait(self, seconds: float) -> None:
        """Return early if a worker ends a trial, or dies."""
        slots = {p.stdout.fileno(): slot for slot, p in self._processes.items() if p.stdout}
        for descriptor in select.select(list(slots), [], [], seconds)[0]:
            if not os.read(descriptor, 4096):
                self.retire(slots[descriptor])

    def retire(self, slot: int) -> None:
        """End a slot's worker. One that is training saves first."""
        if process := self._processes.pop(slot, None):
            _end([process])

    def close(self) -> None:
        _end([self._processes.pop(slot) for slot in list(self._processes)])


def _end(processes: list[Process]) -> None:
    with ExitStack() as waits:
        for process in processes:
            waits.enter_context(process).terminate()
