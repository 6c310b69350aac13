"""From the messages that a file holds to those that a template takes."""

from collections.abc import Collection
from typing import Any

from treadle.data.examples.example import Chat, UnusableRow, UnwantedRow
from treadle.data.examples.tools import link_results, read_calls
from treadle.data.examples.values import (
    exact_text,
    is_blank,
    is_setting,
    parse_cell,
    structure,
    tidy_text,
    truth,
)
from treadle.tables.cells import cell_text
from treadle.text.messages import END_THINK, REASONING_KEYS, is_learned, split_reasoning

MAX_MESSAGES = 1000
"""Each answer's prompt is rendered anew, which takes time with the square of their number."""
_CALL = "call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
# Other trainers' marks on a message, each with the value that means "learn this".
_MARKS = dict.fromkeys(("weight", "train", "training", "trainable", "train_on_turn"), True)
_MARKS |= dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "loss_weight", "learn"), True)
_MARKS |= {"masked": False}
# These train part of a message, or mean one thing to one trainer and the opposite to another.
_UNCLEAR_MARKS = ("mask", "train_detail", "training_detail", "loss_scale")
_THOUGHT_PARTS = ("thinking", "reasoning")


def as_messages(value: Any) -> list[Any] | None:
    """The messages in a cell that may also hold text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_cell(value.strip())
    items = value if isinstance(value, list) else [value]
    keys = _lowered(items[0]) if items and isinstance(items[0], dict) else {}
    has_body = keys.keys() & {"content", "value", "tool_calls", "function_call"}
    return items if _role(keys) in _ROLES and has_body else None


def read_turns(value: Any, ignored: Collection[str]) -> Chat:
    """One message for each that the file has. `complete` makes a chat of them."""
    if isinstance(value, str) and value.strip():
        value = parse_cell(value.strip())
    if is_blank(value):
        raise UnusableRow("the chat is empty")
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UnusableRow("the chat is not a list of messages with a role and a content")
    if len(value) > MAX_MESSAGES:
        raise UnusableRow(f"the chat is over the limit of {MAX_MESSAGES:,} messages")
    return [_turn({k: v for k, v in _lowered(turn).items() if k not in ignored}) for turn in value]


def answers_in(turns: Chat) -> Chat:
    return [turn for turn in turns if turn["role"] in ("assistant", _CALL)]


def mark(turn: dict[str, Any], name: str, value: Any) -> None:
    """Follow a mark that says whether a message is to be learned."""
    if (said := truth(value)) is None:
        raise UnusableRow(f"'{name}' is {cell_text(value)[:30]}, and only 0 or 1 can be followed")
    learns = said == _MARKS.get(name, True)
    if answers_in([turn]):
        turn |= {} if learns else {"weight": 0}
    elif learns and name != "weight":  # In OpenAI's form only an answer's weight counts.
        turn["weight"] = 1


def complete(turns: Chat) -> tuple[Chat, bool]:
    """The chat up to its last answer to learn, and whether a question or a result follows that."""
    chat = _with_calls_joined([t for t in turns if t["content"] or t["role"] != "system"])
    chat = _with_analysis_joined(chat)
    if not answers_in(chat):
        raise UnusableRow("the chat has no answer")
    if not any(map(is_learned, chat)):
        raise UnwantedRow("no answer is marked to be learned")
    has_rest = chat[-1]["role"] != "assistant"
    while not is_learned(chat[-1]):
        chat.pop()
    if not any(turn["role"] == "user" for turn in chat):
        raise UnusableRow("the chat has no question")
    for turn in chat:
        if not (turn["content"] or turn.get("tool_calls") or turn["role"] == "tool"):
            part = "answer" if turn["role"] == "assistant" else "question"
            raise UnusableRow(f"the {part} is empty")
    return chat, has_rest


def _lowered(turn: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): item for key, item in turn.items() if item is not None}


def _role(keys: dict[str, Any]) -> str:
    return cell_text(keys.get("role") or keys.get("from")).strip().lower()


def _turn(keys: dict[str, Any]) -> dict[str, Any]:
    if (role := _ROLES.get(_role(keys))) is None:
        raise UnusableRow(f"the role '{_role(keys)[:30]}' is not system, user, assistant or tool")
    body = keys.pop("content" if "content" in keys else "value", None)
    if function_call := keys.pop("function_call", None):
        role, turn = _CALL, _content(body) | {"tool_calls": read_calls(function_call)}
    elif role == _CALL:
        thought, end, call = cell_text(body).rpartition(END_THINK)
        turn = {"content": tidy_text(thought + end), "tool_calls": read_calls(call)}
    else:
        turn = _content(body, is_result=role == "tool")
    turn = {"role": role} | turn
    for key, value in keys.items():
        if key in ("role", "from") or is_blank(value):
            continue
        if key in _MARKS or (key == "label" and truth(value) is not None):
            mark(turn, key, value)
        elif key in _UNCLEAR_MARKS:
            raise UnusableRow(f"a message has '{key}'; mark whole answers with `weight`, 0 or 1")
        elif key in ("tool_calls", *REASONING_KEYS) and not answers_in([turn]):
            raise UnusableRow(f"a message that is no answer has '{key}'")
        elif key in REASONING_KEYS:
            turn[key] = _reasoning(turn, key, value)
        elif key == "tool_calls":
            turn |= {key: calls} if (calls := read_calls(value)) else {}
        else:
            turn[key] = exact_text(value) if isinstance(value, str) else structure(value)
    return turn


def _reasoning(turn: dict[str, Any], key: str, value: Any) -> str:
    text = exact_text(value)
    if is_setting(text):
        raise UnusableRow(f"'{key}' is {text}, which is no reasoning; --ignore skips that key")
    if any(turn.get(other, text).strip() != text.strip() for other in REASONING_KEYS):
        raise UnusableRow(f"an answer has other reasoning beside '{key}'; --ignore skips a key")
    return text


def _content(body: Any, *, is_result: bool = False) -> dict[str, Any]:
    if not (isinstance(body, list) and body and isinstance(body[0], dict)):
        return {"content": tidy_text(body)}
    kinds = [part.get("type") if isinstance(part, dict) else None for part in body]
    if any(kind not in ("text", *_THOUGHT_PARTS) for kind in kinds):
        if is_result and not any(kind in ("image", "image_url") for kind in kinds):
            return {"content": tidy_text(body)}  # A tool may well return a list of objects.
        raise UnusableRow("a message has a part that is not text")

    def joined(*wanted: str) -> str:
        parts = [part for part in body if part["type"] in wanted]
        return "".join(cell_text(part.get(part["type"]) or part.get("text")) for part in parts)

    thought = joined(*_THOUGHT_PARTS)
    return {"content": tidy_text(joined("text"))} | (
        {REASONING_KEYS[0]: thought} if thought else {}
    )


def _with_analysis_joined(turns: Chat) -> Chat:
    """The chat with each of Harmony's thought messages joined to the next answer."""
    chat: Chat = []
    thoughts: Chat = []
    for turn in turns:
        is_answer = turn["role"] == "assistant"
        channel = cell_text(turn.get("channel")).strip().lower() if is_answer else ""
        if channel and turn.get("recipient", "all") != "all" and "tool_calls" not in turn:
            raise UnusableRow("an answer has a 'recipient'; write the call in `tool_calls`")
        if channel == "analysis":
            thoughts.append(turn)
            if "tool_calls" not in turn:
                continue
            turn = turn | {"content": ""}
        if thoughts and not is_answer:
            break
        chat.append(_with_thoughts(turn, thoughts) if thoughts else turn)
        thoughts = []
    if thoughts:
        raise UnusableRow("no answer follows a message of the channel 'analysis'")
    return chat


def _with_thoughts(answer: dict[str, Any], thoughts: Chat) -> dict[str, Any]:
    if any(thought.get("weight") != answer.get("weight") for thought in thoughts):
        raise UnusableRow("only one of an analysis and its answer is marked to be learned")
    if any(split_reasoning(turn)[0] for turn in (*thoughts, answer)):
        raise UnusableRow("an answer has other reasoning beside its analysis")
    reasoning = "\n\n".join(filter(None, (thought["content"] for thought in thoughts)))
    rest = {key: value for key, value in answer.items() if key != "channel"}
    return rest | ({REASONING_KEYS[0]: reasoning} if reasoning else {})


def _with_calls_joined(turns: Chat) -> Chat:
    """The chat with each of ShareGPT's call messages joined to its answer."""
    chat: Chat = []
    for turn in turns:
        last = chat[-1] if chat else {}
        is_bare_call = turn["role"] == _CALL and not turn["content"]
        is_bare_call &= turn.keys() <= {"role", "content", "tool_calls", "weight"}
        is_alike = last.get("role") == "assistant" and last.get("weight") == turn.get("weight")
        if is_bare_call and is_alike:
            last["tool_calls"] = [*last.get("tool_calls", ()), *turn["tool_calls"]]
        else:
            chat.append(turn | {"role": "assistant"} if turn["role"] == _CALL else turn)
    if any(turn["role"] == _CALL for turn in turns):
        link_results(chat)
    return chat
