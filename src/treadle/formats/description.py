"""What a stored model says about itself, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from treadle.architecture.shape import MOST_LAYERS, Shape
from treadle.errors import InputError
from treadle.hub import snapshot
from treadle.recipe.validation import validate

if TYPE_CHECKING:
    from treadle.model.weights import Weights

_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Description:
    shape: Shape
    context: int
    """The longest sequence that the model was made for."""
    levels: int | None = None
    """The number of values for each scale, if the model was trained with few-level weights."""
    stop_ids: tuple[int, ...] = ()
    """Tokens that end generation, besides those that the tokenizer knows."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The publisher's generation_config.json, which exports pass on."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The publisher's config.json, of which exports pass on what the shape does not say."""
    base_type: str | None = None
    """For weights that training keeps in fp32: the type of the model that it started from."""


class WeightFiles(Protocol):
    def fetch(self) -> list[Path]:
        """Download the files if need be, and check what can be checked without torch."""

    def open(self) -> "Weights":
        """The tensors, each checked to be there and of the right size."""


@dataclass(frozen=True)
class Place:
    """A model's folder. That of a hub model holds only the files that were asked for."""

    folder: Path
    hub_id: str | None = None

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.hub_id else None

    def download(self, *patterns: str) -> None:
        if self.hub_id:
            snapshot(self.hub_id, patterns, self.revision)

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)


def checked_shape(values: Mapping[str, Any], origin: str) -> Shape:
    shape = validate(Shape, values, folder=None, origin=origin)
    if shape.layers > MOST_LAYERS:
        raise InputError(f"{origin}: {shape.layers} layers are over the limit of {MOST_LAYERS}.")
    return shape


def check_tensors(
    found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], place: Place
) -> None:
    """Refuse unless the files hold exactly the tensors that the settings call for."""
    if missing := [name for name in expected if name not in found]:
        raise InputError(
            f"{place} lacks {_some(missing)}. Copy or download the model again, or correct its "
            "settings."
        )
    if surplus := [name for name in found if name not in expected]:
        raise InputError(
            f"{place} holds {_some(surplus)}, for which its settings have no place. It is another "
            "architecture, or the settings belong to another model."
        )
    for name, size in expected.items():
        if found[name] != size:
            raise InputError(
                f"{place}: the tensor {name} has size {list(found[name])}, and the settings call "
                f"for {list(size)}. They may belong to another model."
            )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"
