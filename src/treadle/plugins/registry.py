"""What the loaded plug-ins offer.

A class can be offered if its base names a `plugin_kind`, such as "optimizer".
"""

import hashlib
import importlib.metadata
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from treadle.console import warn
from treadle.errors import InputError
from treadle.files import file_sha256, json_sha256
from treadle.sections.choices import NAME_PATTERN, Options

ENTRY_POINTS = "treadle.plugins"
ClassT = TypeVar("ClassT", bound=type)


@dataclass(frozen=True)
class Plugin:
    name: str
    """That of its file, or of its package."""
    sha256: str
    module: str
    file: Path | None = None
    """Set if `load_plugin` read it, and so other processes must be told of it."""
    source: bytes = field(default=b"", repr=False)
    """The file as it was when it was read."""

    @property
    def version(self) -> str:
        """As a recipe's `plugins` records it."""
        return f"{self.name}@sha256:{self.sha256}"

    def has_version(self, recorded: str) -> bool:
        """A renamed file is the same plug-in."""
        return recorded.endswith(f"@sha256:{self.sha256}")


@dataclass(frozen=True)
class Offer:
    plugin: Plugin
    offered: type[Any]

    @property
    def options_type(self) -> type[Options]:
        return getattr(self.offered, "Options", Options)

    def configured(self, values: dict[str, Any]) -> type[Any]:
        """The class with its `options` set, so that no constructor need take them."""
        return _with_options(self.offered, self.options_type.model_validate(values))


_files: dict[str, Plugin] = {}
"""By the name of the module that each was run as."""
_offers: dict[tuple[str, str], Offer] = {}
"""By kind and name."""
_configured: dict[tuple[type, str], type] = {}


def offer(name: str) -> Callable[[ClassT], ClassT]:
    """A decorator that lets recipes use a class by this name. Its base class says as what."""
    caller = sys._getframe(1).f_globals["__name__"]
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f'Offer a class under a plain name, as in @offer("lion"), not {name!r}.')

    def enter(offered: ClassT) -> ClassT:
        kind = getattr(offered, "plugin_kind", None)
        if kind is None:
            raise InputError(f"'{name}' must derive from a class of treadle, such as treadle.Hook.")
        new = Offer(_files.get(caller) or _imported(caller), offered)
        if not issubclass(new.options_type, Options):
            raise InputError(f"The Options of '{name}' must derive from treadle.Options.")
        earlier = _offers.get((kind, name), new).plugin
        if earlier.module != caller:
            raise InputError(f"{earlier.name} and {new.plugin.name} both offer '{name}'.")
        _offers[kind, name] = new
        return offered

    return enter


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a Python file, so that recipes can use what it offers. It replaces one of its name."""
    file = Path(path).expanduser().absolute()
    if file.suffix != ".py" or not file.is_file():
        raise InputError(f"The plug-in {path} is not a Python file.")
    source = file.read_bytes()
    module = ModuleType("treadle_plugin_" + os.fsencode(file.stem).hex())
    module.__file__ = str(file)
    _forget(module.__name__)
    sha256 = hashlib.sha256(source).hexdigest()
    _files[module.__name__] = Plugin(file.name, sha256, module.__name__, file, source)
    sys.modules[module.__name__] = module
    try:
        # The very bytes that were hashed, and never a compiled copy that lies beside them.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        _forget(module.__name__)
        raise InputError(f"The plug-in {path} cannot be loaded: {_explain(error, file)}") from error
    if not any(one.plugin.module == module.__name__ for one in _offers.values()):
        warn(f"{path} offers nothing. Mark a class with @treadle.offer(NAME).")


def load_plugins(paths: Iterable[str | os.PathLike[str]]) -> None:
    files = list(dict.fromkeys(Path(path).expanduser() for path in paths))
    names = [file.name for file in files]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two plug-ins are named {twice[0]}. Rename one.")
    for file in files:
        load_plugin(file)


def plugin_files() -> list[Plugin]:
    """Those that were loaded from files, in that order."""
    return list(_files.values())


@contextmanager
def own_plugins() -> Iterator[None]:
    """Forget the files that are loaded meanwhile, as at the end of a command."""
    files, offers = dict(_files), dict(_offers)
    try:
        yield
    finally:
        for module in list(_files):
            _forget(module)
        _files.update(files)
        _offers.update({key: one for key, one in offers.items() if one.plugin.file})


def loaded_offer(kind: str, name: str) -> Offer | None:
    return _offers.get((kind, name))


def find_offer(kind: str, name: str) -> Offer | None:
    """Installed plug-ins are imported only for a name that nothing else offers."""
    if (kind, name) not in _offers:
        _import_installed()
    return loaded_offer(kind, name)


def offered_names(kind: str) -> list[str]:
    return sorted(name for of_kind, name in _offers if of_kind == kind)


def require_offer(kind: str, name: str, recorded: str | None = None) -> Offer:
    """`recorded` is the version of the plug-in that a run or model was made with."""
    if found := find_offer(kind, name):
        return found
    needed = f"the plug-in {recorded}" if recorded else "a plug-in"
    raise InputError(
        f"The {kind} '{name}' needs {needed}, which is not loaded. If you trust its code, give it "
        "with --plugin FILE, or install its package."
    )


@cache
def _import_installed() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # The run may need another one.
            warn(f"the installed plug-in {entry.value} cannot be loaded: {error!r}")


def _imported(module: str) -> Plugin:
    """A module that Python imported. Within a package, all of the package's source counts."""
    name = module.partition(".")[0]
    top = sys.modules.get(name)
    if folders := getattr(top, "__path__", None):
        found = ((f, folder) for folder in folders for f in sorted(Path(folder).rglob("*.py")))
        hashes = {file.relative_to(folder).as_posix(): file_sha256(file) for file, folder in found}
        return Plugin(name, json_sha256(hashes), module)
    file = Path(getattr(top, "__file__", None) or "")
    if not file.is_file():
        raise InputError("A run records the hash of a plug-in's file, so put this class into one.")
    return Plugin(file.name, file_sha256(file), module)


def _forget(module: str) -> None:
    _files.pop(module, None)
    for key in [key for key, one in _offers.items() if one.plugin.module == module]:
        del _offers[key]


def _with_options(offered: type, options: Options) -> type:
    """One class for equal options, since compiled code is tied to the class."""
    key = (offered, options.model_dump_json())
    if key not in _configured:
        members = {"options": options, "__module__": offered.__module__}
        _configured[key] = type(offered.__name__, (offered,), members)
    return _configured[key]


def _explain(error: Exception, file: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(file)]
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{''.join(lines[-1:])}{kind}{error}"
