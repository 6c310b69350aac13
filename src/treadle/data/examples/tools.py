"""Schemas and calls of tools in OpenAI's form, whichever form a file has them in."""

import re
from typing import Any

from treadle.data.examples.example import Chat, UnusableRow
from treadle.data.examples.values import is_blank, structure

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_schemas(value: Any) -> list[dict[str, Any]]:
    return _functions(value, "the tools are not a list of schemas that each have a name")


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Tool calls with their arguments as objects, as servers hand them to a template."""
    if isinstance(value, str) and not _TAGGED_CALL.sub("", value).strip():
        value = _TAGGED_CALL.findall(value)
    calls = _functions(value, "a tool call is not an object with a name")
    for call in calls:
        function = call["function"]
        given = function.pop("parameters", None) if "arguments" not in function else None
        given = function.get("arguments", given)
        function["arguments"] = {} if is_blank(given) else structure(given)
        if not isinstance(function["arguments"], dict):
            raise UnusableRow(f"the arguments of a call of {function['name'][:40]} are no object")
    return calls


def link_results(chat: Chat) -> None:
    """Give calls the ids, and results the ids and names, that the older forms lack."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in chat:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                count += 1
                call.setdefault("id", f"call{count:05}")  # Mistral wants nine letters and digits.
        elif message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _functions(value: Any, fault: str) -> list[dict[str, Any]]:
    items = None if is_blank(value) else structure(value)
    functions = []
    for given in items if isinstance(items, list) else filter(None, [items]):
        item = structure(given)
        if isinstance(item, dict) and "function" not in item:
            outer = {key: item.pop(key) for key in ("id", "type") if key in item}
            item = outer | {"type": "function", "function": item}
        function = item["function"] if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UnusableRow(fault)
        functions.append(item if "type" in item else {"type": "function"} | item)
    return functions
