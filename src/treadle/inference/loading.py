"""A model ready for use, together with its tokenizer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import torch

from treadle.architecture.shape import Shape
from treadle.devices.choice import pick_device, pick_dtype
from treadle.devices.torch_settings import default_settings
from treadle.errors import InputError
from treadle.formats.find import StoredModel, find_model
from treadle.host_memory import host_memory_bytes
from treadle.inference.generation import Completion, Generator, IsDone, Request
from treadle.kernels.trials import fp32_is_faster
from treadle.model.build import build_model
from treadle.model.decoder import Decoder
from treadle.model.generate import GREEDY, Sampling
from treadle.text.tokenizer import Tokenizer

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
        """Each prompt's new tokens, without the one that stopped it.

        A prompt that is given several times gets other draws each time.
        """
        repeats: dict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        requests = [Request(ids, max_tokens, next(repeats[tuple(ids)])) for ids in prompts]
        done = self.completions(requests, sampling=sampling, stop_ids=stop_ids, is_done=is_done)
        return [each.tokens for each in sorted(done, key=lambda each: each.number)]

    def completions(
        self,
        requests: Iterable[Request],
        *,
        sampling: Sampling = GREEDY,
        stop_ids: Collection[int] | None = None,
        is_done: IsDone | None = None,
        batch_tokens: int | None = None,
    ) -> Iterator[Completion]:
        """Each request's completion, in the order in which they end."""
        generator = self._generator(sampling, stop_ids, is_done)
        return replace(generator, batch_tokens=batch_tokens).complete(requests)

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
        steps = self._generator(sampling, stop_ids, is_done).stream([Request(prompt, max_tokens)])
        tokens = (each.tokens[-1] for each in steps if each.stop_id is None)
        return text_pieces(self.tokenizer, prompt, tokens)

    def _generator(
        self, sampling: Sampling, stop_ids: Collection[int] | None, is_done: IsDone | None
    ) -> Generator:
        stop_ids = self.stop_ids if stop_ids is None else stop_ids
        return Generator(self.model, sampling, stop_ids, self.tokenizer.vocab_size, is_done)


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


def fastest_dtype(shape: Shape, device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it, unless a CPU is faster in fp32 and has the room for it."""
    dtype = pick_dtype(device)
    if (device.type, dtype) == ("cpu", torch.bfloat16):
        has_room = 4 * shape.parameters < host_memory_bytes() // 2
        return torch.float32 if has_room and fp32_is_faster(shape) else dtype
    return dtype


@default_settings()
def load(
    name: str | Path, device: str = "auto", precision: str = "auto", revision: str | None = None
) -> LoadedModel:
    """A run folder, a checkpoint, a Hugging Face or Meta folder, or a hub id, for inference."""
    place = pick_device(device)
    dtype = pick_dtype(place, precision)
    stored = find_model(name, revision)
    if precision == "auto":
        dtype = fastest_dtype(stored.shape, place)
    tokenizer = stored.load_tokenizer()
    return LoadedModel(build_model(stored.shape, stored.weights(), place, dtype), tokenizer, stored)
