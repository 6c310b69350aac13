"""One treadle file in the making, and the account of what became of each original key."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from treadle.errors import RecipeError
from treadle.importers.interpolation import interpolate
from treadle.importers.places import Places
from treadle.importers.rules import NEXT_TOKEN, Kind, Rule, Rules
from treadle.recipe.schema import is_under
from treadle.text.printable import printable

Status = Literal["translated", "no_effect", "unsupported", "waived"]
Choice = TypeVar("Choice")
_NULL_WORDS = ("", "null", "None")


@dataclass(frozen=True)
class Account:
    key: str
    status: Status
    detail: str
    """The treadle keys that it went into, or the reason why there are none."""


@dataclass(frozen=True)
class Note:
    """An assumption, or a trap in the original."""

    key: str | None
    """The treadle key that it is about. Overriding that key settles it."""
    text: str


@dataclass(frozen=True)
class ImportedTable:
    header: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Original:
    path: Path
    values: Any
    places: Places


@dataclass(frozen=True)
class ConfigFormat:
    name: str
    recognises: Callable[[Any], bool]
    translate: Callable[[Original], list["Translation"]]
    rules: Rules | None = None
    """For a format that comes as YAML, whose indentation a paste may lose."""


class Translation:
    def __init__(
        self,
        original: Original,
        values: Mapping[str, Any],
        rules: Rules,
        kind: Literal["recipe", "search", "campaign"] | None = "recipe",
        prefix: str = "",
        outside: Container[str] = (),
    ) -> None:
        """`values` lie under `prefix` in the file, but for the keys `outside` it.

        Without a `kind`, they are only accounted for.
        """
        self.kind, self.name = kind, str(kind)
        self.places = original.places
        self.settings: dict[str, Any] = {}
        """By dotted treadle key."""
        self.notes: list[Note] = []
        self.table: ImportedTable | None = None
        self._origin, self._rules = original.path, rules
        self._prefix, self._outside = prefix, outside
        self._given = dict(_walk(values))
        self._accounts: dict[str, tuple[Status, str]] = {}
        self._sections = {key[: dot.start()] for key in rules for dot in re.finditer(r"\.", key)}
        for key, rule in rules.items():
            if rule.to and (self.has(key) or rule.to not in self.settings):
                self.put(rule.to, self[key], key)
            elif rule.only is not None:
                self._require(key, rule)

    def __getitem__(self, key: str) -> Any:
        """The value, checked, or else the source trainer's default."""
        rule = self._rules[key]
        value = self.read(key, self._given[key], rule.kind) if self.has(key) else None
        return rule.default if value is None else value

    def has(self, key: str) -> bool:
        value = self._given.get(key)
        return value is not None and value not in _NULL_WORDS

    def mentions(self, key: str) -> bool:
        """Whether the file has the key, if only as null."""
        return key in self._given

    def first(self, *keys: str) -> str:
        """Of a setting's several names, the one that the file uses, or else the last."""
        return next(filter(self.has, keys), keys[-1])

    def need(self, key: str) -> Any:
        if (value := self[key]) is None or value in ([], {}):
            raise self.error(key, "this key is required")
        return value

    def read(self, key: str, value: Any, kind: Kind) -> Any:
        """`value`, which is or lies within that of `key`, as `kind`."""
        try:
            resolved = interpolate(value, self._given)
            return None if resolved is None and value is not None else kind(resolved)
        except ValueError as error:
            raise self.error(key, f"should be {error} (got {_short(value)})") from None
        except RecursionError:
            raise self.error(key, "refers to itself") from None

    def error(self, key: str, problem: str) -> RecipeError:
        return RecipeError(f"{self._origin}: {self._full(key)}: {problem}.")

    def other_objective(self, key: str, finding: str, reason: str = NEXT_TOKEN) -> RecipeError:
        return self.error(
            key,
            f"{finding}, so the original trains another objective, and no waiver covers that. "
            f"In treadle, {reason}",
        )

    def choose(self, key: str, choices: Mapping[Any, Choice]) -> Choice:
        """What the value stands for. A waived value stands for the first choice."""
        value = self[key]
        if value not in choices:
            known = ", ".join(str(choice) for choice in choices if choice is not None)
            self.refuse(key, f"treadle has only {known}")
        return choices.get(value, next(iter(choices.values())))

    def put(self, target: str, value: Any, *keys: str) -> None:
        """Set a treadle key from the original's `keys`. None leaves it at its default."""
        if value is None:
            return
        self.settings[target] = value
        for key in keys:
            status, earlier = self._accounts.get(key, ("no_effect", ""))
            if status != "unsupported":
                targets = f"{earlier}, {target}" if status == "translated" else target
                self._accounts[key] = "translated", targets

    def idle(self, reason: str, *keys: str) -> None:
        for key in keys:
            self._accounts.setdefault(key, ("no_effect", reason))

    def withdraw(self, target: str, reason: str) -> None:
        """Unset a treadle key. The original's keys that set nothing else have no effect."""
        self.settings.pop(target, None)
        for key, (status, detail) in self._accounts.items():
            if status == "translated":
                others = ", ".join(other for other in detail.split(", ") if other != target)
                self._accounts[key] = (status, others) if others else ("no_effect", reason)

    def refuse(self, key: str, reason: str) -> None:
        """Record that the key changes the result in a way that treadle cannot follow."""
        value = _short(self._given[key]) if self.has(key) else None
        if value is None and key in self._rules:
            value = f"{_short(self[key])}, by default"
        self._accounts[key] = "unsupported", f"it is {value}; {reason}"

    def note(self, key: str | None, text: str) -> None:
        self.notes.append(Note(key, text))

    def accounts(self) -> list[Account]:
        """One for each key of the file, and for each default that is unsupported."""
        found: dict[str, tuple[Status, str]] = {}
        for key, value in self._given.items():
            is_divided = isinstance(value, dict) and value and key not in self._accounts
            if not any(parent in found for parent in _parents(key)) and not (
                is_divided and key not in self._rules
            ):
                found[key] = self._accounts.get(key) or self._unread(key)
        found |= {key: one for key, one in self._accounts.items() if one[0] == "unsupported"}
        return [Account(self._full(key), *one) for key, one in found.items()]

    def _full(self, key: str) -> str:
        return printable(key if key.partition(".")[0] in self._outside else self._prefix + key)

    def _require(self, key: str, rule: Rule) -> None:
        if self[key] in (None, [], {}, *(rule.only or ())):
            self.idle(f"it agrees with treadle: {rule.reason}", key)
        elif rule.waivable:
            self.refuse(key, f"in treadle, {rule.reason}")
        else:
            raise self.other_objective(key, f"it is {_short(self._given[key])}", str(rule.reason))

    def _unread(self, key: str) -> tuple[Status, str]:
        wildcards = (f"{parent}.*" for parent in reversed(_parents(key)))
        rule = next((self._rules[k] for k in (key, *wildcards) if k in self._rules), None)
        if not self.has(key) or self._given[key] in ([], {}):
            return "no_effect", "it is not set"
        if rule and rule.reason:
            return "no_effect", rule.reason
        if key in self._rules and self[key] is False:
            return "no_effect", "it is switched off"
        if key in self._sections and key not in self._rules:
            raise self.error(key, "should be a section of `key: value` lines")
        if key not in self._rules:  # Its value is not shown, as it could be a password.
            return "unsupported", "it is unknown to treadle"
        return "unsupported", f"it is {_short(self._given[key])}; treadle cannot use it here"


def overlaps(key: str, others: Sequence[str]) -> bool:
    """Whether a dotted key is, holds or lies inside one of `others`."""
    return is_under(key, others) or any(is_under(other, [key]) for other in others)


def plain_name(name: str) -> str:
    """A name that can be part of a dotted key or of a file's name."""
    return re.sub(r"[^\w-]+", "_", name).strip("_-")[:60] or "unnamed"


def ratio(part: float, whole: float) -> float:
    """7.5e-5 of 7.5e-4 as 0.1, not 0.09999999999999999."""
    return float(f"{part / whole:.14g}") if whole else 0.0


def _walk(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from _walk(value, f"{prefix}{key}.")


def _parents(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key[:400])]


def _short(value: Any) -> str:
    shown = str(value).lower() if isinstance(value, bool) else " ".join(str(value)[:200].split())
    return printable(shown if len(shown) <= 50 else f"{shown[:47]}...")
