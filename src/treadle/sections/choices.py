"""Sections that choose something by name, where a plug-in's name brings keys of its own."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import InitErrorDetails

from treadle.sections.fields import Section

NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
PluginName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]


class Options(Section):
    """A plug-in's keys, as annotated attributes of a pydantic model."""

    model_config = ConfigDict(validate_default=True)

    @field_validator("*")
    @classmethod
    def _absolute(cls, value: Any) -> Any:
        """A job has another working folder."""
        return value.expanduser().absolute() if isinstance(value, Path) else value


class Choice(Section):
    """With a built-in name, unknown keys are errors. With another, they are the plug-in's options.

    Those are checked as the recipe is resolved, so a stored one opens without its plug-ins.
    """

    model_config = ConfigDict(extra="allow")
    name_key: ClassVar[str] = "name"
    built_in_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that do nothing for a plug-in, unless its options have them too."""

    @classmethod
    def built_in_names(cls) -> list[str]:
        annotation = cls.model_fields[cls.name_key].annotation
        literals = (a for a in (annotation, *get_args(annotation)) if get_origin(a) is Literal)
        return [name for literal in literals for name in get_args(literal)]

    @property
    def plugin_name(self) -> str | None:
        """The chosen name, unless it is built in."""
        name: str = getattr(self, self.name_key)
        return None if name in self.built_in_names() else name

    @property
    def stated_options(self) -> dict[str, Any]:
        """The keys that the section itself does not have."""
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if cls.name_key in values and values[cls.name_key] not in cls.built_in_names():
            return values
        errors: list[InitErrorDetails] = [
            {"type": "extra_forbidden", "loc": (str(key),), "input": value}
            for key, value in values.items()
            if key not in cls.model_fields
        ]
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return values

    @model_serializer(mode="wrap")
    def _with_null_options(self, dump: SerializerFunctionWrapHandler) -> Any:
        """An option that is left out of a saved recipe would go back to its default."""
        return dump(self) | {key: None for key, v in self.stated_options.items() if v is None}
