"""From a row's columns to a chat."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.data.tables.cells import cell_text, find_column, list_columns, typed_text
from treadle.data.tables.json_rows import is_too_deep
from treadle.errors import InputError
from treadle.recipe.data import COLUMN_KEYS, SourceSpec

MAX_MESSAGES = 1000
"""Finding a chat's answers in its text takes time with the square of their number."""
MAX_LITERAL_CHARACTERS = 1 << 18
# The usual names, best first.
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("question", "questions", "instruction", "prompt", "query", "problem", "input")
_ANSWERS = ("answer", "answers", "output", "completion", "response", "solution", "reply")
QUESTION_COLUMNS = (*_QUESTIONS, "user", "q")
ANSWER_COLUMNS = (*_ANSWERS, "assistant", "a")
_CONTEXTS = ("context", "passage")
_SYSTEMS = ("system", "system_prompt", "system_message")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    "tool": "tool",
}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!)")

Chat = list[dict[str, str]]


class UnusableRow(Exception):
    """The row gives no example. The message says why."""


@dataclass(frozen=True)
class Layout:
    """Which column plays which part. Either `chat` is set, or `question` and `answer`."""

    chat: str | None = None
    question: str | None = None
    answer: str | None = None
    context: str | None = None
    """Goes before the question."""
    input: str | None = None
    """Goes after an instruction."""
    system: str | None = None

    def read(self, values: Mapping[str, Any]) -> tuple[Chat, str]:
        """The row as a chat that ends with an answer, and its first question without context."""

        def value(column: str | None) -> Any:
            return values[column] if column else None

        if self.chat:
            chat, question = _turns(value(self.chat)), ""
        elif _is_turn_list(value(self.question)) and _is_turn_list(value(self.answer)):
            chat, question = _turns([*value(self.question), *value(self.answer)]), ""
        else:
            question = _join(_text(value(self.question)), _text(value(self.input)))
            prompt = question and _join(_text(value(self.context)), question)
            answer = _text(_first_answer(value(self.answer)))
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        chat = _complete(chat)
        if (system := _text(value(self.system))) and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        return chat, question or next(turn["content"] for turn in chat if turn["role"] == "user")


def find_layout(columns: Sequence[str], spec: SourceSpec) -> Layout | None:
    named = [name for key in COLUMN_KEYS if (name := getattr(spec, key))]
    taken = [find_column(columns, name) for name in named]

    def pick(name: str | None, usual: Sequence[str]) -> str | None:
        if name:
            return find_column(columns, name)
        free = [column for column in columns if column not in taken]
        taken.append(find_column(free, *usual))
        return taken[-1]

    system = pick(spec.system, _SYSTEMS)
    if not (spec.question or spec.answer or spec.context) and (chat := pick(None, _CHATS)):
        return Layout(chat=chat, system=system)
    question, answer = pick(spec.question, QUESTION_COLUMNS), pick(spec.answer, ANSWER_COLUMNS)
    if question is None or answer is None:
        return None
    is_instruction = find_column([question], "instruction") is not None
    return Layout(
        question=question,
        answer=answer,
        context=pick(spec.context, _CONTEXTS),
        input=pick(None, ["input"]) if is_instruction else None,
        system=system,
    )


def check_columns(origin: str, columns: Sequence[str], spec: SourceSpec) -> None:
    """Refuse a file that lacks a named column, or in which no layout is found."""
    listed = list_columns(columns)
    for part in COLUMN_KEYS:
        name = getattr(spec, part)
        if name and find_column(columns, name) is None:
            raise InputError(
                f"{origin} has no column '{name}' for the {part}. Its columns are {listed}. "
                f"Name one of them with --{part}, or with the source's `{part}` key in a recipe."
            )
    if find_layout(columns, spec) is None:
        raise InputError(
            f"{origin}: cannot tell which columns hold the questions and the answers. Its columns "
            f"are {listed}. Name them with --question COLUMN and --answer COLUMN (in a recipe, the "
            "source's `question` and `answer` keys). If the file has no header row, add one."
        )


def _text(value: Any) -> str:
    text = typed_text(value)
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise UnusableRow(f"a cell holds the spreadsheet error {text}")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise UnusableRow("the text holds half of a Unicode surrogate pair")
    return text


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _first_answer(value: Any) -> Any:
    """Reading-comprehension sets list the accepted answers, some as {"text": [...]}."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value[0] if value else ""
    return value


def _is_turn_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _turns(value: Any) -> Chat:
    if isinstance(value, str) and value.strip():
        value = parse_cell(value.strip())
    if not value:
        raise UnusableRow("the chat is empty")
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise UnusableRow("the chat is not a list of messages with a role and a content")
    if len(value) > MAX_MESSAGES:
        raise UnusableRow(f"the chat is over the limit of {MAX_MESSAGES:,} messages")
    return [_turn({str(key).lower(): item for key, item in turn.items()}) for turn in value]


def parse_cell(text: str) -> Any:
    """A list inside a cell: JSON, or Python's spelling as pandas writes it."""
    # Python's parser takes hundreds of bytes for each character.
    is_short = len(text) <= MAX_LITERAL_CHARACTERS
    for parse in (json.loads, ast.literal_eval) if is_short else (json.loads,):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if not is_too_deep(value := parse(text)):
                # Tuples and sets are no JSON values.
                return json.loads(json.dumps(value, default=str))
    return text


def _turn(turn: dict[str, Any]) -> dict[str, str]:
    role = cell_text(turn.get("role") or turn.get("from")).strip().lower()
    if role not in _ROLES:
        raise UnusableRow(f"the role '{role[:30]}' is not system, user, assistant or tool")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise UnusableRow("structured tool calls are not supported")
    content: Any = turn.get("value") if turn.get("content") is None else turn["content"]
    if _is_turn_list(content):
        if any(not isinstance(part, dict) or part.get("type") != "text" for part in content):
            raise UnusableRow("a message has a part that is not text")
        content = "".join(cell_text(part.get("text")) for part in content)
    return {"role": _ROLES[role], "content": _text(content)}


def _complete(chat: Chat) -> Chat:
    """The chat up to its last answer: nothing after that could be learned from."""
    chat = [turn for turn in chat if turn["content"] or turn["role"] != "system"]
    while chat and chat[-1]["role"] != "assistant":
        chat.pop()
    if not chat:
        raise UnusableRow("the chat has no answer")
    if not any(turn["role"] == "user" for turn in chat):
        raise UnusableRow("the chat has no question")
    for turn in chat:
        if not turn["content"]:
            part = "answer" if turn["role"] == "assistant" else "question"
            raise UnusableRow(f"the {part} is empty")
    return chat
