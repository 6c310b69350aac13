"""A chat with a loaded model."""

from collections.abc import Iterator

from treadle.console import warn
from treadle.errors import InputError
from treadle.inference.loading import LoadedModel
from treadle.model.generate import Sampling
from treadle.text.chat import prompt_ids, reply_stop_ids


class Conversation:
    def __init__(
        self, loaded: LoadedModel, *, system: str | None, max_tokens: int, sampling: Sampling
    ) -> None:
        self._loaded, self._max_tokens, self._sampling = loaded, max_tokens, sampling
        self._stop_ids = {*reply_stop_ids(loaded.tokenizer), *loaded.stop_ids}
        self._opening = [{"role": "system", "content": system}] if system else []
        self.messages = list(self._opening)
        self.was_cut = False
        """Whether the last reply reached `max_tokens`."""

    def reset(self) -> None:
        self.messages = list(self._opening)

    def reply(self, question: str) -> Iterator[str]:
        """The answer, piece by piece. One that is broken off is remembered as far as it came."""
        try:
            "".join([question, *(message["content"] for message in self._opening)]).encode()
        except UnicodeError as error:
            raise InputError("The message is not valid UTF-8. Convert it first.") from error
        self.messages.append({"role": "user", "content": question})
        prompt = self._prompt()
        answer = {"role": "assistant", "content": ""}
        self.messages.append(answer)
        self.was_cut = False
        for piece in self._loaded.stream(
            prompt,
            max_tokens=self._max_tokens,
            sampling=self._sampling,
            stop_ids=self._stop_ids,
            is_done=self._is_cut,
        ):
            answer["content"] += piece
            yield piece

    def _is_cut(self, written: list[int]) -> bool:
        self.was_cut = len(written) == self._max_tokens
        return self.was_cut

    def _prompt(self) -> list[int]:
        """The chat so far, less its oldest turns if the model's context cannot hold it."""
        context = self._loaded.stored.context
        room = context - min(self._max_tokens, context // 2)
        first = len(self._opening)
        for start in range(first, len(self.messages), 2):
            ids = prompt_ids(self._loaded.tokenizer, self._opening + self.messages[start:])
            if len(ids) <= room:
                break
        if start > first:
            warn(f"The model reads {context} tokens, so it no longer sees the oldest turns.")
        if len(ids) > context:
            warn(f"The model was made for {context} tokens, and this message has {len(ids)}.")
        return ids
