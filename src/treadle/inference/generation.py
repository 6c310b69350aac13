"""Continuing many prompts at once.

Each sequence has a slot of the key-value cache, and one that ends gives its slot to the next
request. A prompt that starts like another in the cache copies that one's keys and values.
"""

import math
import os
from bisect import bisect
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from treadle.console import warn
from treadle.devices.choice import is_out_of_memory
from treadle.devices.torch_settings import default_settings
from treadle.errors import InputError, TreadleError
from treadle.files import json_sha256
from treadle.host_memory import host_memory_bytes
from treadle.model.attention import Cache
from treadle.model.chunks import MASK_QUERIES
from treadle.model.decoder import Decoder
from treadle.model.generate import GREEDY, Sampling

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 32768}
MOST_NEW_TOKENS = 131_072
_MOST_SLOTS = {"cpu": 64, "mps": 64, "cuda": 256}
_WORTH_SHARING = 16
"""A prompt waits for another to be read if that saves it so many tokens."""

IsDone = Callable[[list[int]], bool]
"""Looks at one sequence's new tokens, and says whether they are enough."""


@dataclass(frozen=True)
class Request:
    """Its draws depend on the seed, its prompt and its key, and on no other request."""

    prompt: Sequence[int]
    max_tokens: int
    key: int | str = 0
    """Tells several samples for one prompt apart."""

    def __post_init__(self) -> None:
        if not 1 <= self.max_tokens <= MOST_NEW_TOKENS:
            raise InputError(
                f"The tokens to generate must be 1 or more, up to a limit of {MOST_NEW_TOKENS:,}, "
                f"not {self.max_tokens}."
            )
        if isinstance(self.prompt, str):  # "12" would pass for the ids 1 and 2.
            raise InputError("A prompt is a list of token ids here. `prompt_ids(text)` gives them.")
        if not len(self.prompt):
            raise InputError("The prompt is empty. Give the model some text to continue.")


@dataclass
class Completion:
    number: int
    """Its request's place among all."""
    tokens: list[int] = field(default_factory=list)
    stop_id: int | None = None
    """The stop token that ended it, which is not among `tokens`."""
    is_finished: bool = False


@dataclass(frozen=True)
class Generator:
    model: Decoder
    sampling: Sampling = GREEDY
    stop_ids: Collection[int] = ()
    vocab_size: int | None = None
    """Rows of the embedding from here on are padding, and are chosen only as stop tokens."""
    is_done: IsDone | None = None
    """Asked after every token, the last too."""
    slots: int | None = None
    """The most sequences at once. By default the device and its memory decide."""
    batch_tokens: int | None = None
    """The most tokens of prompts in one pass."""

    def complete(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Each request's completion, as soon as it is finished."""
        return (each for each in self.stream(requests) if each.is_finished)

    def stream(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Each request's completion, whenever it has grown by a token or has ended."""
        seed = self.sampling.seed
        waiting = deque(_Sequence(number, each, seed) for number, each in enumerate(requests))
        if not waiting:
            return
        longest = max(each.reach for each in waiting)
        slots = min(len(waiting), self.slots or _slots_that_fit(self.model, longest))
        batch_tokens = self.batch_tokens or BATCH_TOKENS[self.model.device.type]
        batch = _Batch(self, Cache(slots, longest), batch_tokens, waiting)
        while waiting or batch.unfinished:
            try:
                grown = batch.step()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or slots == 1:
                    raise
                slots, batch_tokens = slots // 2, max(1, batch_tokens // 2)
                warn(f"memory ran out, so generation goes on with {slots} sequences at once.")
                waiting.extendleft(reversed(batch.unfinished))
                batch = _Batch(self, Cache(slots, longest), batch_tokens, waiting)
            else:
                yield from grown


def _slots_that_fit(model: Decoder, length: int) -> int:
    """By all the memory and not by what is free, so that a repeat has the same batches."""
    shape, device = model.shape, model.device
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory // 4
    else:
        room = host_memory_bytes() // 8
    per_token = 2 * shape.layers * shape.kv_heads * shape.head_dim * model.dtype.itemsize
    return max(1, min(_MOST_SLOTS[device.type], room // (per_token * length)))


class _Sequence:
    def __init__(self, number: int, request: Request, seed: int | None) -> None:
        self.completion = Completion(number)
        self.tokens = list(map(int, request.prompt))
        self.reach = len(self.tokens) + request.max_tokens
        self.cached = 0
        self._seed, self._key, self._given = seed, request.key, len(self.tokens)

    @cached_property
    def draws(self) -> np.random.Generator:
        name = json_sha256([self._seed, self._key, self.tokens[: self._given]])
        return np.random.default_rng(None if self._seed is None else int(name, 16))

    @property
    def unread(self) -> int:
        """Its last token is read together with the other slots', in the next step."""
        return len(self.tokens) - 1 - self.cached


class _Batch:
    """The sequence `_live[i]` has slot i."""

    def __init__(
        self, settings: Generator, cache: Cache, batch_tokens: int, waiting: deque[_Sequence]
    ) -> None:
        self._live: list[_Sequence] = []
        self._unread: list[_Sequence] = []
        self._settings, self._model = settings, settings.model
        self._cache, self._batch_tokens, self._waiting = cache, batch_tokens, waiting
        padding = range(self._model.shape.vocab_size)[settings.vocab_size :]
        banned = [i for i in padding if settings.vocab_size and i not in settings.stop_ids]
        self._banned = torch.tensor(banned, dtype=torch.long, device=self._model.device)
        scalings = {block.rope.scaling for block in self._model.shape.blocks() if block.rope}
        self._long_from = [s.original_context for s in scalings if s and s.name == "longrope"]

    @property
    def unfinished(self) -> list[_Sequence]:
        return [each for each in self._live + self._unread if not each.completion.is_finished]

    @default_settings()
    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """One more token for each sequence."""
        self._drop_finished()
        free = self._cache.slots - len(self._live)
        if 8 * free >= self._cache.slots:  # One pass over the weights then reads several prompts.
            self._unread = [self._waiting.popleft() for _ in range(min(free, len(self._waiting)))]
        while self._unread:
            self._admit()
        live, settings = self._live, self._settings
        logits = self._model.logits(self._forward(0, live, 1)[:, 0])
        if not logits.sum().isfinite():
            raise TreadleError("The model's logits are not finite, so its weights are damaged.")
        logits = settings.sampling.penalised(logits, (each.tokens for each in live))
        logits.index_fill_(-1, self._banned, -math.inf)
        chosen = settings.sampling.choose(logits, [each.draws for each in live]).tolist()
        for each, token in zip(live, chosen, strict=True):
            self._append(each, token)
        return [each.completion for each in live]

    def _append(self, sequence: _Sequence, token: int) -> None:
        completion, is_done = sequence.completion, self._settings.is_done
        if token in self._settings.stop_ids:
            completion.stop_id, completion.is_finished = token, True
            return
        sequence.tokens.append(token)
        completion.tokens.append(token)
        is_full = len(sequence.tokens) == sequence.reach
        completion.is_finished = bool(is_done and is_done(completion.tokens)) or is_full

    def _drop_finished(self) -> None:
        """The last sequences move into the gaps, so that the slots in use are one slice."""
        live, count = self._live, len(self.unfinished)
        gaps = [slot for slot in range(count) if live[slot].completion.is_finished]
        last = [slot for slot in range(count, len(live)) if not live[slot].completion.is_finished]
        self._cache.copy(last, gaps, max((live[slot].cached for slot in last), default=0))
        for gap, slot in zip(gaps, last, strict=True):
            live[gap] = live[slot]
        del live[count:]

    def _admit(self) -> None:
        """Read the new prompts, except those that had better copy from one of the others."""
        # Among sorted texts, a neighbour has the longest common start.
        held = sorted((self._start(each), slot) for slot, each in enumerate(self._live))
        now: list[_Sequence] = []
        later: list[_Sequence] = []
        sources = {}
        previous: tuple[int, ...] = ()
        for each in sorted(self._unread, key=self._start):
            start = self._start(each)
            at = bisect(held, (start, 0))
            near = ((_common(start, text), slot) for text, slot in held[max(0, at - 1) : at + 1])
            each.cached, sources[each] = max(near, default=(0, 0))
            saved = _common(start, previous) - each.cached
            (later if saved >= min(_WORTH_SHARING, max(1, each.unread)) else now).append(each)
            previous = start
        now.sort(key=lambda each: -each.unread)
        first = len(self._live)
        self._live, self._unread = self._live + now, later
        copies = {slot: sources[each] for slot, each in enumerate(now, first) if each.cached}
        self._cache.copy(list(copies.values()), list(copies), max(each.cached for each in now))
        self._read_prompts(first)

    def _start(self, sequence: _Sequence) -> tuple[int, ...]:
        """What decides its keys and values: its tokens, and which frequencies LongRoPE gives it."""
        return (sum(sequence.reach > n for n in self._long_from), *sequence.tokens[:-1])

    def _read_prompts(self, first: int) -> None:
        """Those from slot `first` on, whose unread parts get shorter from slot to slot."""
        live = self._live
        while first < len(live) and (longest := live[first].unread):
            width = min(longest, MASK_QUERIES, self._batch_tokens)
            rows, padding = [], 0
            for each in live[first : first + self._batch_tokens // width]:
                padding += longest - each.unread
                if not each.unread or 16 * padding > self._batch_tokens:  # A new pass costs less.
                    break
                rows.append(each)
            for done in range(0, longest, width):
                self._forward(first, rows, min(width, longest - done), keep_last=True)
            first += len(rows)

    def _forward(
        self, first: int, rows: list[_Sequence], width: int, *, keep_last: bool = False
    ) -> Tensor:
        """The states of the next `width` tokens of each sequence, from slot `first` on."""
        model, cache = self._model, self._cache
        new = [each.tokens[each.cached : each.cached + width] for each in rows]
        tokens = torch.tensor([ids + [0] * (width - len(ids)) for ids in new], device=model.device)
        starts, reaches = [each.cached for each in rows], [each.reach for each in rows]
        positions = cache.admit(tokens, first, starts, reaches)
        states = model.hidden_under(partial(cache.mask, model.dtype), tokens, positions, cache)
        for each in rows:
            each.cached = min(each.cached + width, len(each.tokens) - keep_last)
        return states


def _common(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    """How many tokens two starts share."""
    return max(0, len(os.path.commonprefix([one, other])) - 1)  # noqa: RUF071
