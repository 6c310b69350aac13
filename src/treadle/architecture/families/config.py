"""The settings in a model's files, read so that an error names the file and the key."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from treadle.architecture.shape import MOST_LAYERS
from treadle.errors import InputError
from treadle.sections.fields import Count, Positive

_COUNT, _NUMBER = TypeAdapter(Count), TypeAdapter(Positive)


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

    def number(self, key: str) -> float:
        try:
            return float(_NUMBER.validate_python(self.get(key)))
        except ValidationError:
            raise self.invalid(key, "a positive number") from None

    @property
    def layers(self) -> int:
        if (layers := self.count("num_hidden_layers")) > MOST_LAYERS:
            raise self.invalid("num_hidden_layers", f"within the limit of {MOST_LAYERS}")
        return layers

    def for_each_layer(self, key: str, allowed: tuple[Any, ...]) -> list[Any] | None:
        if not (values := self.get(key)):
            return None
        is_whole = isinstance(values, list) and len(values) >= self.layers
        if not is_whole or any(value not in allowed for value in values):
            raise self.invalid(key, f"a list with {' or '.join(map(str, allowed))} for each layer")
        return list(values[: self.layers])

    def without(self, key: str) -> "Config":
        return Config({**self, key: None}, self.origin)

    def expect_class(self, name: str) -> None:
        # The first Llama conversions spelled it LLaMAForCausalLM.
        if str(self.get("architectures") or [name]).lower() != str([name]).lower():
            raise self.unsupported("architectures", name)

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
