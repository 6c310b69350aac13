"""What tasks ask of a model, in terms of text."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from treadle.console import warn
from treadle.errors import TreadleError
from treadle.evals.answers import split_thought
from treadle.evals.batching import Batcher
from treadle.evals.likelihood import Ids, Likelihood, continuation_likelihoods
from treadle.inference.generation import BATCH_TOKENS, Request
from treadle.inference.loading import LoadedModel, text_pieces
from treadle.recipe.data import Data
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder

REASONING_TOKENS = 4096
Encode = Callable[[Sequence[str]], list[list[int]]]


@dataclass(frozen=True)
class Reply:
    thought: str
    answer: str | None
    """None if the reply ended within its reasoning."""


class Scorer:
    def __init__(self, loaded: LoadedModel, batch_tokens: int | None = None) -> None:
        self.loaded = loaded
        self.batcher = Batcher(batch_tokens or BATCH_TOKENS[loaded.model.device.type])
        self.window = loaded.stored.context

    @cached_property
    def training_data(self) -> Data | None:
        """How the model's own run laid out its text, if it comes from one."""
        stored = self.loaded.stored
        recipe = RunFolder(stored.checkpoint or Path(stored.name)).recipe
        return Recipe.load(recipe).data if recipe.is_file() else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self.loaded.tokenizer
        return [tokenizer.opening_ids + ids for ids in tokenizer.encode_batch(texts)]

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of texts from the chat template, which writes BOS and its other tokens itself."""
        return [self.loaded.tokenizer.encode_with_specials(text) for text in texts]

    def likelihoods(
        self, requests: Sequence[tuple[str, Sequence[str]]], encode: Encode | None = None
    ) -> list[list[Likelihood]]:
        """For each context, the likelihood of each of its continuations."""
        encoded = [self._encode_request(*request, encode or self.encode) for request in requests]
        self._warn_of_cuts(
            sum(
                len(context) > 1 and len(context) + max(map(len, endings)) - 1 > self.window
                for context, endings in encoded
            )
        )
        found = continuation_likelihoods(self.loaded.model, encoded, self.window, self.batcher)
        check_finite([likelihood for group in found for likelihood in group])
        return found

    def _encode_request(
        self, context: str, endings: Sequence[str], encode: Encode
    ) -> tuple[Ids, list[Ids]]:
        """Each whole text's own tokens, split where the first of them leaves the context's.

        A token that spans the join is thus scored, and all endings are scored from one place.
        """
        head, *wholes = encode([context.rstrip(), *(context + ending for ending in endings)])
        fork = len(os.path.commonprefix([head, *wholes]))  # noqa: RUF071
        return head[:fork] or self.loaded.prompt_ids(""), [whole[fork:] for whole in wholes]

    def write(
        self,
        prompts: Sequence[Ids],
        *,
        max_tokens: int,
        stops: Sequence[str] = (),
        stop_ids: Collection[int] | None = None,
        reasoning_tokens: int | None = None,
    ) -> list[Reply]:
        """Each prompt's greedy continuation, up to the first of `stops`.

        With `reasoning_tokens`, a reply may think first, and then gets that many tokens more.
        """
        loaded = self.loaded
        longest = max(map(len, prompts), default=0)
        # Where both do not fit, the answer gets at most half of the window.
        max_tokens = min(max_tokens, max(self.window - longest, self.window // 2, 1))
        room = max(1, self.window - max_tokens)
        self._warn_of_cuts(sum(len(prompt) > room for prompt in prompts))
        kept = [prompt[-room:] or loaded.prompt_ids("") for prompt in prompts]
        openings = [loaded.tokenizer.decode(list(prompt[-16:])) for prompt in kept]

        def split(text: str, opening: str = "") -> tuple[str, str | None]:
            return ("", text) if reasoning_tokens is None else split_thought(text, opening)

        # A batch does not say whose tokens it asks about, and one template opens all its prompts.
        def is_done(ids: list[int]) -> bool:
            answer = split(loaded.tokenizer.decode(ids), openings[0])[1] if stops else None
            return any(stop in (answer or "") for stop in stops)

        def continuations(those: list[Ids], most: int) -> list[list[int]]:
            # Sorted, prompts that begin alike are in the cache together.
            order = sorted(range(len(those)), key=lambda number: list(those[number]))
            requests = [Request(those[number], most) for number in order]
            done = loaded.completions(
                requests, stop_ids=stop_ids, is_done=is_done, batch_tokens=self.batcher.tokens
            )
            found = self.batcher.collect(done, len(those), min(longest, room) + most)
            return [ids for _, ids in sorted(zip(order, found, strict=True))]

        def reply(number: int) -> Reply:
            text = "".join(text_pieces(loaded.tokenizer, kept[number], written[number]))
            thought, answer = split(text, openings[number])
            if answer is not None:
                answer = min((answer.partition(s)[0] for s in stops), key=len, default=answer)
            return Reply(thought, answer)

        written = continuations(kept, max_tokens)
        cut = [n for n, ids in enumerate(written) if len(ids) == max_tokens and reply(n).thought]
        spare = self.window - max((len(kept[n]) for n in cut), default=0) - max_tokens
        if (more := min(reasoning_tokens or 0, spare)) > 0 and cut:
            longer = continuations([kept[n] for n in cut], max_tokens + more)
            for number, ids in zip(cut, longer, strict=True):
                written[number] = ids
        replies = [reply(number) for number in range(len(kept))]
        if endless := sum(one.answer is None for one in replies):
            warn(
                f"{self.batcher.activity}: {endless} replies ended within their reasoning, and "
                "count as wrong. `eval --max-tokens` gives them more room."
            )
        return replies

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            warn(
                f"{self.batcher.activity}: {count} prompts lose their start, to fit the model's "
                f"context of {self.window} tokens."
            )


def check_finite(likelihoods: Sequence[Likelihood]) -> None:
    if not all(math.isfinite(likelihood.log_probability) for likelihood in likelihoods):
        raise TreadleError("The model's logits are not finite, so its weights are damaged.")
