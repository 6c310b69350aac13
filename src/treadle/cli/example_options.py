"""What `inspect` and `finetune` are told about a file of examples."""

import json
from typing import Annotated, Any

from cyclopts import Parameter

from treadle.errors import InputError

Ignored = Annotated[list[str] | None, Parameter(negative="")]


def template_variables(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        example = '{"enable_thinking": true}'
        raise InputError(f"--chat-template-kwargs takes JSON, such as '{example}'.") from error
