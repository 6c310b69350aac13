"""From a row's columns to an example."""

from collections.abc import Iterable
from typing import Any

from treadle.data.examples import turns
from treadle.data.examples.example import Chat, Example, UnusableRow, UnwantedRow
from treadle.data.examples.layouts import Columns
from treadle.data.examples.tools import read_schemas
from treadle.data.examples.values import (
    exact_text,
    is_blank,
    is_setting,
    parse_cell,
    structure,
    tidy_text,
    truth,
)
from treadle.recipe.data import SourceSpec
from treadle.tables.cells import cell_text, column_key
from treadle.tables.json_rows import Ambiguous, repeated_keys
from treadle.tables.records import Record
from treadle.text.messages import REASONING_KEYS, is_learned, split_reasoning

# `apply_chat_template` takes these for itself, and they would change the rendering.
_NOT_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")
_REJECTIONS = ("false", "wrong", "incorrect", "undesirable")


def holds_marks(column: str, values: Iterable[Any]) -> bool:
    """Whether a column says what to learn. A `label` may as well name a topic.

    An odd value, such as "unsure", does not undo a column that calls some answers wrong.
    """

    def is_mark(value: Any) -> bool:
        if truth(value) is not None:
            return True
        name, parsed = column_key(column), parse_cell(cell_text(value).strip())
        if name == "weight":
            return isinstance(parsed, int | float | list)
        return name == "loss_mask" or (name in ("train", "masked") and isinstance(parsed, list))

    stated = [value for value in values if not is_blank(value)]
    marks = [value for value in stated if is_mark(value)]
    rejects = any(cell_text(mark).strip().lower() in _REJECTIONS for mark in marks)
    return len(marks) == len(stated) or (rejects and 2 * len(marks) > len(stated))


class RowReader:
    """Reads one row, and knows afterwards what of it was not used."""

    def __init__(self, record: Record, layout: Columns, spec: SourceSpec) -> None:
        self._record, self._layout, self._spec = record, layout, spec
        self._ignored = set(map(column_key, spec.ignore or ()))
        self._unread = dict.fromkeys(record.values)
        self._has_rest = self._has_other_answers = False
        is_all = spec.loss_on == "completions" and layout.chat is not None
        self._trains_all = spec.loss_on == "all" or is_all

    def read(self) -> Example:
        layout = self._layout
        self._check_keys()
        if not is_blank(self._take(layout.media)):
            raise UnusableRow(f"the column '{layout.media}' holds more than text")
        is_plain = self._is_plain()
        if is_plain:
            question, completion = exact_text(self._take(layout.question)), self._completion()
            chat = [_message("user", question), _message("assistant", completion)]
        else:
            chat, question = self._chat() if layout.chat else self._exchange()
        self._follow_marks(chat)
        if not is_plain:
            chat, self._has_rest = turns.complete(self._with_system(chat))
            self._add_reasoning(chat[-1])
        self._check_marks(chat)
        question = question or next(turn["content"] for turn in chat if turn["role"] == "user")
        place = self._record.place
        return Example(chat, self._variables(), question, place, is_plain, self._trains_all)

    def unused(self) -> list[str]:
        values = self._record.values
        columns = (c for c in self._unread if not is_blank(values[c]))
        named = [f"the column {c[:60]!r}" for c in columns if column_key(c) not in self._ignored]
        if self._has_other_answers:
            named.append("all but the first of a list of answers")
        if self._has_rest:
            named.append("messages after the last answer")
        return named

    def _take(self, column: str | None) -> Any:
        self._unread.pop(column or "", None)
        return self._peek(column)

    def _peek(self, column: str | None) -> Any:
        return self._record.values[column] if column else None

    def _check_keys(self) -> None:
        """Refuse a repeated key, in the columns that are read."""
        values, layout = self._record.values, self._layout
        used = [c for c in values if c in (*layout.parts().values(), *layout.marks)]
        keys = [c for c in used if isinstance(values, Ambiguous) and c in values.repeated]
        for key in (*keys, *repeated_keys([values[column] for column in used])):
            if column_key(key) not in self._ignored:
                raise UnusableRow(f"the key {key[:60]!r} has several values in one object")

    def _turns(self, value: Any) -> Chat:
        return turns.read_turns(value, self._ignored)

    def _is_plain(self) -> bool:
        """TRL's rule: `prompt` and `completion` as text. Any part of a chat makes it a chat."""
        spec, parts = self._spec, self._layout.parts()
        columns = [parts.pop(part, "") for part in ("question", "answer")]
        return (
            list(map(column_key, columns)) == ["prompt", "completion"]
            and parts.keys() <= {"marks", "media"}
            and not (spec.question or spec.answer or spec.chat_template_kwargs)
            and not any(turns.as_messages(self._peek(column)) for column in columns)
        )

    def _completion(self) -> str:
        if not (text := exact_text(self._take(self._layout.answer))).strip():
            raise UnusableRow("the answer is empty")
        return text

    def _chat(self) -> tuple[Chat, str]:
        chat = self._turns(self._take(self._layout.chat))
        if not turns.answers_in(chat[-1:]) and not is_blank(self._peek(self._layout.answer)):
            chat += self._answer()
        return chat, ""

    def _exchange(self) -> tuple[Chat, str]:
        layout = self._layout
        history, asked = self._history(), self._take(layout.question)
        if given := turns.as_messages(asked):
            prompt, question = self._turns(given), ""
            for answer in () if self._trains_all else turns.answers_in(prompt):
                answer["weight"] = 0
        else:
            question = tidy_text(asked)
            instruction, context, more = (
                tidy_text(self._take(column))
                for column in (layout.instruction, layout.context, layout.input)
            )
            question = _joined(question, "" if more == question else more)
            text = _joined("" if instruction == question else instruction, context, question)
            prompt = [_message("user", text if question or instruction else "")]
        completion = self._answer()
        if turns.answers_in(prompt[-1:]) and turns.answers_in(completion[:1]):
            raise UnusableRow(
                "the prompt ends in the start of the answer, and only whole answers are trained; "
                "move that start into the completion"
            )
        return [*history, *prompt, *completion], "" if history else question

    def _answer(self) -> Chat:
        value = self._take(self._layout.answer)
        if given := turns.as_messages(value):
            return self._turns(given)
        first, *others = accepted_answers(value)
        self._has_other_answers = any(other != first for other in others)
        return [_message("assistant", tidy_text(first))]

    def _history(self) -> Chat:
        value = self._take(self._layout.history)
        if is_blank(value) or not (history := structure(value)):
            return []
        if not turns.as_messages(history):
            pairs = history if isinstance(history, list) else [history]
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise UnusableRow(
                    "the history is no list of [question, answer] pairs or of messages; if it is "
                    "text to go before the question, name it as the context"
                )
            history = [m for q, a in pairs for m in (_message("user", q), _message("assistant", a))]
        return self._turns(history)

    def _with_system(self, chat: Chat) -> Chat:
        system = tidy_text(self._peek(self._layout.system))
        own = chat[0]["content"] if chat[0]["role"] == "system" else ""
        if own in ("", system):
            self._take(self._layout.system)
        return chat if own else [_message("system", system), *chat]

    def _add_reasoning(self, answer: dict[str, Any]) -> None:
        if split_reasoning(answer)[0] is None:
            columns = [self._layout.reasoning, self._layout.solution]
            if is_setting(self._peek(columns[0])):
                del columns[0]
            texts = dict.fromkeys(tidy_text(self._take(column)) for column in columns)
            if reasoning := _joined(*(text for text in texts if text != answer["content"])):
                answer[REASONING_KEYS[0]] = reasoning

    def _follow_marks(self, chat: Chat) -> None:
        for column in self._layout.marks:
            if not holds_marks(column, [self._peek(column)]) or is_blank(raw := self._take(column)):
                continue
            name, marks, answers = column_key(column), structure(raw), turns.answers_in(chat)
            if not isinstance(marks, list):
                verdict = _message("assistant", "")
                turns.mark(verdict, name, raw)
                if not is_learned(verdict):
                    raise UnwantedRow(f"'{column}' is {cell_text(raw)}, which --ignore overrules")
            elif len(marks) in (len(chat), len(answers)):
                marked = chat if len(marks) == len(chat) else answers
                for turn, value in zip(marked, marks, strict=True):
                    turns.mark(turn, name, value)
            else:
                raise UnusableRow(f"'{column}' has {len(marks)} values for {len(chat)} messages")

    def _check_marks(self, chat: Chat) -> None:
        wanted = [turn.pop("weight") for turn in chat if turn.get("weight")]
        if wanted and not self._trains_all:
            raise UnusableRow("a message that is no answer is to be learned; that is loss_on: all")
        if any(turn.get("weight") == 0 for turn in chat):
            if not any(map(is_learned, chat)):
                raise UnwantedRow("no answer is marked to be learned")
            if self._trains_all:
                raise UnusableRow("an answer is not to be learned; that needs loss_on: answers")

    def _variables(self) -> dict[str, Any]:
        value = self._take(self._layout.variables)
        own = {} if is_blank(value) else structure(value)
        if not isinstance(own, dict):
            raise UnusableRow("chat_template_kwargs is not an object")
        variables = (self._spec.chat_template_kwargs or {}) | own
        if reserved := [name for name in _NOT_VARIABLES if name in variables]:
            raise UnusableRow(f"chat_template_kwargs cannot set {reserved[0]}")
        stated = variables.pop("tools", None)
        tools = read_schemas(stated or self._take(self._layout.tools))
        # For an empty list, some templates print their instructions on tools.
        return variables | ({"tools": tools} if tools else {})


def _message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def accepted_answers(value: Any) -> list[Any]:
    """Reading-comprehension sets list the accepted answers, some as {"text": [...]}."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value = value["text"]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value or [""]
    return [value]
