"""Holds or fails one rank at an exact place, so that tests need not race a run.

Python imports this at start-up in the processes of a test that uses `support.ranks.Traps`.
A trap is a file named RANK-PLACE-STEP. It springs once.
"""

import errno
import os
import re
import signal
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def spring(place, step):
    trap = Path(os.environ["TRAPS"], f"{os.environ.get('RANK', 0)}-{place}-{step}")
    if not trap.exists():
        return
    if trap.read_text() == "disk full":
        trap.unlink()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    trap.write_text(str(os.getpid()))
    signals, wakeup = os.pipe()
    if place != "save":  # That is another thread, which only a kill releases.
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
    trap.rename(f"{trap}.sprung")
    os.read(signals, 1)


def trap_steps(module):
    take = module.Feed.take

    def trapped(self, step):
        spring("step", step)
        return take(self, step)

    module.Feed.take = trapped


def trap_validations(module):
    on_step, measure = module.Validator.on_step, module.Validator._sum

    def noting_step(self, report):
        self.step = report.step
        on_step(self, report)

    def trapped(self, *arguments):
        spring("validation", getattr(self, "step", 0))
        return measure(self, *arguments)

    module.Validator.on_step, module.Validator._sum = noting_step, trapped


def trap_saves(module):
    save_file = module.save_file

    def trapped(tensors, file):
        file.write_bytes(b"half a file")
        spring("save", re.search(r"step-(\d+)", file.parent.name)[1])
        save_file(tensors, file)

    module.save_file = trapped


class PatchOnImport:
    patches = {
        "treadle.training.feed": trap_steps,
        "treadle.training.hooks.validation": trap_validations,
        "treadle.checkpoint.writer": trap_saves,
    }

    def find_spec(self, name, path, target=None):
        if name not in self.patches:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchOnImport())
