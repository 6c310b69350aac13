"""The settings in a model's files, read so that an error names the file and the key."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from treadle.errors import InputError
from treadle.sections.fields import Count

_COUNT = TypeAdapter(Count)


class Config(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        super().__init__(values)
        self.origin = origin

    def count(self, key: str, default: int = 0) -> int:
        """A positive setting, which is required unless it has a default."""
        value = self.get(key)
        if value is None and default:
            return default
        try:
            return int(_COUNT.validate_python(value))
        except ValidationError:
            raise self.invalid(key, "a positive whole number") from None

    def section(self, key: str) -> "Config":
        section = self.get(key) or {}
        if not isinstance(section, dict):
            raise self.invalid(key, "a JSON object or null")
        return Config(section, self.origin)

    def invalid(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.origin}: {key} is {self._shown(key)}. It must be {expected}.")

    def unsupported(self, key: str, supported: str) -> InputError:
        return InputError(
            f"{self.origin}: {key} is {self._shown(key)}, which treadle does not implement. "
            f"It reads only {supported}."
        )

    def _shown(self, key: str) -> str:
        return "missing" if self.get(key) is None else str(self[key])[:60]
