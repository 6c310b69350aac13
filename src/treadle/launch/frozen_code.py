"""A copy of treadle that later edits and upgrades do not reach."""

import shutil
import sys
from pathlib import Path

import treadle
from treadle.files import atomic_folder, file_sha256, json_sha256
from treadle.locks import folder_lock

_PACKAGE = Path(treadle.__file__).parent


def code_sha256() -> str:
    return json_sha256({str(file): file_sha256(_PACKAGE / file) for file in _source_files()})


def frozen_code_path(parent: Path) -> Path:
    """Where `freeze_code(parent)` puts today's code. Jobs in the queue keep their older copy."""
    return parent.resolve() / f"code-{code_sha256()[:12]}"


def freeze_code(parent: Path) -> Path:
    """Copy the package, unless it is there. `python -m treadle` in the returned folder runs it."""
    code = frozen_code_path(parent)
    with folder_lock(parent, wait=True):
        if not code.exists():
            with atomic_folder(code) as scratch:
                for file in _source_files():
                    copy = scratch / _PACKAGE.name / file
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(_PACKAGE / file, copy)
    return code


def frozen_command(code: Path) -> list[str]:
    """`treadle` from that copy, in any working folder. PYTHONPATH could not hold a colon."""
    program = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); "
    program += "runpy.run_module('treadle', run_name='__main__')"
    return [sys.executable, "-P", "-c", program, str(code)]


def _source_files() -> list[Path]:
    files = (path.relative_to(_PACKAGE) for path in _PACKAGE.rglob("*") if path.is_file())
    return [f for f in files if not any(p.startswith((".", "__pycache__")) for p in f.parts)]
