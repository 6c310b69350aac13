"""A model ready for use, together with its tokenizer."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.devices.choice import pick_device, pick_dtype
from treadle.devices.torch_settings import default_settings
from treadle.errors import InputError
from treadle.formats.find import StoredModel, find_model
from treadle.model.build import build_model
from treadle.model.decoder import Decoder
from treadle.model.generate import GREEDY, IsDone, Sampling, new_tokens
from treadle.text.tokenizer import Tokenizer

MOST_NEW_TOKENS = 131_072
_UNFINISHED_CHARACTER = "\ufffd"
_DECODING_CONTEXT = 8


@dataclass(frozen=True)
class LoadedModel:
    model: Decoder
    tokenizer: Tokenizer
    stored: StoredModel

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*self.stored.stop_ids, *self.tokenizer.stop_ids]))

    def prompt_ids(self, text: str) -> list[int]:
        """A prompt's tokens, after BOS if the model expects one. An empty one starts a document."""
        tokenizer = self.tokenizer
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError("The prompt is not valid UTF-8. Convert it first.") from error
        ids = tokenizer.encode(text)
        start = tokenizer.bos_id if tokenizer.adds_bos else None if ids else tokenizer.eos_id
        return ids if start is None else [start, *ids]

    def complete(self, prompt: str, *, max_tokens: int = 128, sampling: Sampling = GREEDY) -> str:
        """The text that follows `prompt`."""
        ids = self.prompt_ids(prompt)
        return "".join(self.stream(ids, max_tokens=max_tokens, sampling=sampling))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_tokens: int,
        sampling: Sampling = GREEDY,
        stop_ids: Collection[int] | None = None,
        is_done: IsDone | None = None,
    ) -> list[list[int]]:
        """Each prompt's new tokens, without the one that stopped it. All go in one batch."""
        continuations: list[list[int]] = [[] for _ in prompts]
        for number, token in self._new_tokens(prompts, max_tokens, sampling, stop_ids, is_done):
            continuations[number].append(token)
        return continuations

    def stream(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        sampling: Sampling = GREEDY,
        stop_ids: Collection[int] | None = None,
        is_done: IsDone | None = None,
    ) -> Iterator[str]:
        """The continuation's text, piece by piece as it is written."""
        tokens = self._new_tokens([prompt], max_tokens, sampling, stop_ids, is_done)
        return text_pieces(self.tokenizer, prompt, (token for _, token in tokens))

    def _new_tokens(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] | None,
        is_done: IsDone | None,
    ) -> Iterator[tuple[int, int]]:
        if not 1 <= max_tokens <= MOST_NEW_TOKENS:
            raise InputError(
                f"The tokens to generate must be 1 or more, up to a limit of {MOST_NEW_TOKENS:,}, "
                f"not {max_tokens}."
            )
        if not all(map(len, prompts)):
            raise InputError("The prompt is empty. Give the model some text to continue.")
        return new_tokens(
            self.model,
            prompts,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_ids=self.stop_ids if stop_ids is None else stop_ids,
            vocab_size=self.tokenizer.vocab_size,
            is_done=is_done,
        )


def text_pieces(tokenizer: Tokenizer, prompt: Sequence[int], new: Iterable[int]) -> Iterator[str]:
    """Decode tokens as they come, holding back a character until all its bytes are there.

    The prompt's end is decoded too, since SentencePiece drops the space that starts a text.
    """
    ids = list(prompt[-_DECODING_CONTEXT:])
    while len(ids) < len(prompt) and tokenizer.decode(ids).startswith(_UNFINISHED_CHARACTER):
        ids = list(prompt[-len(ids) - 1 :])
    shown = len(tokenizer.decode(ids))
    for token in new:
        ids.append(token)
        if piece := tokenizer.decode(ids).rstrip(_UNFINISHED_CHARACTER)[shown:]:
            shown += len(piece)
            yield piece
    if rest := tokenizer.decode(ids)[shown:]:
        yield rest


@default_settings()
def load(
    name: str | Path, device: str = "auto", precision: str = "auto", revision: str | None = None
) -> LoadedModel:
    """A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id, for inference."""
    place = pick_device(device)
    dtype = pick_dtype(place, precision)
    stored = find_model(name, revision)
    tokenizer = stored.load_tokenizer()
    return LoadedModel(build_model(stored.shape, stored.weights(), place, dtype), tokenizer, stored)
