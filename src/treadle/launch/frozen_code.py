"""A copy of treadle and of the loaded plug-ins' files, which later edits do not reach."""

import hashlib
import sys
from pathlib import Path

import treadle
from treadle.files import atomic_folder, json_sha256
from treadle.locks import folder_lock
from treadle.ownership import set_aside
from treadle.plugins.registry import plugin_files

_PACKAGE = Path(treadle.__file__).parent
_PLUGINS = Path("plug-ins")  # No module can have this name.


def code_sha256() -> str:
    """Of treadle alone. A recipe records its plug-ins."""
    return _sha256(_package_files())


def frozen_code_path(parent: Path) -> Path:
    """Where `freeze_code(parent)` puts today's code. Jobs in the queue keep their older copy."""
    return parent.resolve() / f"code-{_sha256(_files())[:12]}"


def freeze_code(parent: Path) -> Path:
    """Copy the code, unless it is there. `python -m treadle` in the returned folder runs it."""
    code, files = frozen_code_path(parent), _files()
    with folder_lock(parent, wait=True):
        # The folder may be someone else's, so neither its name nor compiled files are trusted.
        if not _holds_only(code, files):
            set_aside(code)
            with atomic_folder(code) as scratch:
                for name, content in files.items():
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).write_bytes(content)
        for compiled in list(code.rglob("*.pyc")):
            compiled.unlink(missing_ok=True)
    return code


def frozen_command(code: Path) -> list[str]:
    """`treadle` from that copy, in any working folder. PYTHONPATH could not hold a colon."""
    program = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); "
    program += "runpy.run_module('treadle', run_name='__main__')"
    return [sys.executable, "-P", "-c", program, str(code)]


def frozen_plugin_flags(code: Path = Path()) -> list[str]:
    """What loads the plug-ins from that copy. By default it is the working folder, as in a job."""
    return [f"--plugin={code / _PLUGINS / plugin.name}" for plugin in plugin_files()]


def _files() -> dict[Path, bytes]:
    package = {_PACKAGE.name / name: content for name, content in _package_files().items()}
    return package | {_PLUGINS / plugin.name: plugin.source for plugin in plugin_files()}


def _package_files() -> dict[Path, bytes]:
    names = (path.relative_to(_PACKAGE) for path in _PACKAGE.rglob("*") if path.is_file())
    own = (n for n in names if not any(p.startswith((".", "__pycache__")) for p in n.parts))
    return {name: (_PACKAGE / name).read_bytes() for name in own}


def _sha256(files: dict[Path, bytes]) -> str:
    return json_sha256({str(n): hashlib.sha256(data).hexdigest() for n, data in files.items()})


def _holds_only(code: Path, files: dict[Path, bytes]) -> bool:
    paths = list(code.rglob("*"))
    if any(path.is_symlink() for path in (code, *paths)):
        return False
    found = {
        p.relative_to(code) for p in paths if not p.is_dir() and p.parent.name != "__pycache__"
    }
    return found == files.keys() and all((code / n).read_bytes() == files[n] for n in files)
