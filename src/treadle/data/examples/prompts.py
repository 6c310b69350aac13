"""From a row to a prompt that the model is to answer itself."""

import json
from typing import Any

from treadle.data.examples import turns
from treadle.data.examples.example import Chat, Example, UnusableRow
from treadle.data.examples.row_reader import RowReader, accepted_answers
from treadle.data.examples.values import exact_text, is_blank, tidy_text
from treadle.data.rows import Task
from treadle.tables.cells import cell_text, column_key
from treadle.text.messages import message_text

_STAND_IN = "?"


class PromptReader(RowReader):
    """A prompt may have any form that an example's has. Its answer is optional, and not learned."""

    def read(self) -> Example:
        layout = self._layout
        self._check_keys()
        if not is_blank(self._take(layout.media)):
            raise UnusableRow(f"the column '{layout.media}' holds more than text")
        references = self._references(self._take(layout.answer))
        is_plain = self._is_plain()
        if is_plain:
            question = exact_text(self._take(layout.question))
            if not question.strip():
                raise UnusableRow("the prompt is empty")
            asked = [{"role": "user", "content": question}]
        else:
            chat, question = self._chat() if layout.chat else self._exchange()
            if not turns.answers_in(chat[-1:]):
                chat += self._answer()
            *asked, answer = turns.complete(self._with_system(chat))[0]
            if not references and message_text(answer) != _STAND_IN:
                references = [message_text(answer)]
        question = question or next(turn["content"] for turn in asked if turn["role"] == "user")
        messages = [*asked, {"role": "assistant", "content": "".join(references[:1])}]
        variables, place = self._variables(), self._record.place
        task = Task(references, self._other_columns())
        return Example(messages, variables, question, place, is_plain, False, task=task)

    def unused(self) -> list[str]:
        columns = (c for c, value in self._other_columns().items() if not is_blank(value))
        return [f"the column {c[:60]!r} (except by a plug-in's reward)" for c in columns]

    def _answer(self) -> Chat:
        return [{"role": "assistant", "content": _STAND_IN}]

    def _is_plain(self) -> bool:
        """TRL's rule: a `prompt` that is text."""
        spec, layout = self._spec, self._layout
        return (
            column_key(layout.question or "") == "prompt"
            and layout.parts().keys() <= {"question", "answer", "solution", "marks", "media"}
            and not (spec.question or spec.chat_template_kwargs)
            and not turns.as_messages(self._peek(layout.question))
        )

    def _references(self, value: Any) -> list[str]:
        if given := turns.as_messages(value):
            value = message_text(self._turns(given)[-1])
        return list(filter(None, map(tidy_text, accepted_answers(value))))

    def _other_columns(self) -> dict[str, Any]:
        values = {c: self._peek(c) for c in self._unread if column_key(c) not in self._ignored}
        plain: dict[str, Any] = json.loads(json.dumps(values, default=cell_text))
        return plain
