"""From a section that names something of a plug-in to its class."""

from typing import Any

from treadle.plugins.registry import Offer, require_offer
from treadle.sections.choices import Choice


def option_values(section: Choice, found: Offer) -> dict[str, Any]:
    """An option may be a key that the section has anyway, such as an optimizer's `beta2`."""
    own = type(section).model_fields.keys()
    shared = own & found.options_type.model_fields.keys() & section.model_fields_set
    stated = {key: getattr(section, key) for key in shared}
    return {key: v for key, v in stated.items() if v is not None} | section.stated_options


def chosen_class(kind: str, section: Choice) -> type[Any]:
    """The class that a section of a resolved recipe names, with its `options` set."""
    found = require_offer(kind, getattr(section, section.name_key))
    return found.configured(option_values(section, found))
