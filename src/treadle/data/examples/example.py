"""What one row of a file of questions or chats says."""

from dataclasses import dataclass, replace
from typing import Any

from treadle.data.rows import Task
from treadle.tables.records import RowLocation

Chat = list[dict[str, Any]]


class UnusableRow(Exception):
    """The row gives no example. The message says why."""


class UnwantedRow(UnusableRow):
    """The file itself says that the row is not to be learned."""


@dataclass(frozen=True, slots=True)
class Example:
    messages: Chat
    """Ends with an answer to learn."""
    variables: dict[str, Any]
    """For the template: `tools`, and the row's `chat_template_kwargs`."""
    question: str
    """The first question, without its context."""
    place: RowLocation
    is_plain: bool
    """Whether the two messages are a prompt and its completion, which get no template."""
    trains_all: bool
    """Whether the loss covers every token, and not only the answers."""
    rejected: "Example | None" = None
    """In a pair: the same prompt with the answer that this one is preferred to."""
    task: Task | None = None
    """Set for a prompt, whose last message is not learned, and may be empty."""

    @property
    def sides(self) -> tuple["Example", ...]:
        """The example itself, or a pair's two answers as examples of their own."""
        return (replace(self, rejected=None), self.rejected) if self.rejected else (self,)

    def as_row(self) -> dict[str, Any]:
        """Columns that are read back as this example."""
        if self.task:
            row = replace(self, task=None).as_row()
            row.pop("completion" if self.is_plain else "messages")
            row |= {"prompt": row.get("prompt", self.messages[:-1])}
            return {**self.task.columns, **row, "answer": self.task.references}
        if self.rejected:
            chosen, rejected = (side.as_row() for side in self.sides)
            key = "completion" if self.is_plain else "messages"
            pair = {"chosen": chosen.pop(key), "rejected": rejected[key]}
            return chosen | pair
        if self.is_plain:
            prompt, completion = self.messages
            return {"prompt": prompt["content"], "completion": completion["content"]}
        kwargs = dict(self.variables)
        extras = {"tools": kwargs.pop("tools", None), "chat_template_kwargs": kwargs}
        return {"messages": self.messages} | {key: item for key, item in extras.items() if item}
