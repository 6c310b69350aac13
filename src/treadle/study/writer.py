"""What a writer is asked and answers, and the writer that is a model in this process."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Protocol

from treadle.errors import InputError
from treadle.evals.answers import split_thought
from treadle.formats.find import find_model
from treadle.text.chat import prompt_ids, reply_stop_ids

if TYPE_CHECKING:
    from treadle.inference.loading import LoadedModel

_PROMPTS_IN_MEMORY = 1024


@dataclass(frozen=True)
class Ask:
    key: str
    """A hash of all that decides the reply. It seeds the draws too."""
    prompt: str
    document: str
    max_tokens: int
    temperature: float


@dataclass(frozen=True)
class Reply:
    text: str
    """Without any reasoning before it."""
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int
    writer: str


Keep = Callable[[Ask, Reply], None]


class Writer(Protocol):
    @property
    def identity(self) -> str:
        """The model, wherever it runs."""

    def write(self, asks: Iterator[Ask], keep: Keep) -> None:
        """Hand each reply to `keep` as it comes. It may leave some out, but never all."""

    def close(self) -> None: ...


class LocalWriter:
    def __init__(self, name: str) -> None:
        self._stored = find_model(name)
        self.identity = self._stored.fingerprint()

    @cached_property
    def _loaded(self) -> "LoadedModel":
        from treadle.inference.loading import load

        return load(self._stored.name, revision=self._stored.revision)

    def write(self, asks: Iterator[Ask], keep: Keep) -> None:
        while some := list(islice(asks, _PROMPTS_IN_MEMORY)):
            self._write(some, keep)

    def close(self) -> None:
        """Training, in another process, needs the device's memory."""
        if self.__dict__.pop("_loaded", None):
            import torch

            gc.collect()
            torch.cuda.empty_cache()

    def _write(self, asks: list[Ask], keep: Keep) -> None:
        from treadle.inference.generation import Request
        from treadle.model.generate import Sampling

        loaded, context = self._loaded, self._stored.context
        tokenizer, requests = loaded.tokenizer, []
        for ask in asks:
            ids = prompt_ids(tokenizer, [{"role": "user", "content": ask.prompt}])
            if len(ids) >= context:
                raise InputError(
                    f"A prompt for {ask.document} has {len(ids):,} tokens, and {self._stored.name} "
                    f"a context of {context:,}. Choose another --writer, or shorter documents."
                )
            requests.append(Request(ids, min(ask.max_tokens, context - len(ids)), ask.key))
        sampling = Sampling(asks[0].temperature, seed=0)
        stop_ids = {*reply_stop_ids(tokenizer), *loaded.stop_ids}
        for done in loaded.completions(requests, sampling=sampling, stop_ids=stop_ids):
            prompt = requests[done.number].prompt
            opening = tokenizer.decode(prompt[-16:])
            text = split_thought(tokenizer.decode(done.tokens), opening)[1] or ""
            counts = len(prompt), len(done.tokens)
            keep(asks[done.number], Reply(text, done.stop_id is None, *counts, self._stored.name))
