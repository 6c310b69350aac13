"""What tasks ask of a model, in terms of text."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from treadle.console import warn
from treadle.errors import TreadleError
from treadle.evals.batching import BATCH_TOKENS, Batcher
from treadle.evals.likelihood import Ids, Likelihood, continuation_likelihoods
from treadle.model.loading import LoadedModel, text_pieces
from treadle.recipe.data import Data
from treadle.recipe.schema import Recipe
from treadle.run_folder import RunFolder


class Scorer:
    def __init__(self, loaded: LoadedModel, batch_tokens: int | None = None) -> None:
        self.loaded = loaded
        self.batcher = Batcher(batch_tokens or BATCH_TOKENS[loaded.model.device.type])
        stored = loaded.stored
        self.window = min(stored.context, stored.sliding_window or stored.context)

    @cached_property
    def training_data(self) -> Data | None:
        """How the model's own run laid out its text, if it comes from one."""
        stored = self.loaded.stored
        recipe = RunFolder(stored.checkpoint or Path(stored.name)).recipe
        return Recipe.load(recipe).data if recipe.is_file() else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self.loaded.tokenizer
        return [tokenizer.opening_ids + ids for ids in tokenizer.encode_batch(texts)]

    def likelihoods(self, requests: Sequence[tuple[str, Sequence[str]]]) -> list[list[Likelihood]]:
        """For each context, the likelihood of each of its continuations."""
        encoded = [self._encode_request(*request) for request in requests]
        self._warn_of_cuts(
            sum(
                len(context) > 1 and len(context) + max(map(len, endings)) - 1 > self.window
                for context, endings in encoded
            )
        )
        found = continuation_likelihoods(self.loaded.model, encoded, self.window, self.batcher)
        check_finite([likelihood for group in found for likelihood in group])
        return found

    def _encode_request(self, context: str, endings: Sequence[str]) -> tuple[Ids, list[Ids]]:
        """As lm-eval splits them: an ending is what the whole text has beyond the context."""
        head, *wholes = self.encode([context.rstrip(), *(context + ending for ending in endings)])
        return head or self.loaded.prompt_ids(""), [whole[len(head) :] for whole in wholes]

    def write(
        self,
        prompts: Sequence[Ids],
        *,
        max_tokens: int,
        stops: Sequence[str] = (),
        stop_ids: Collection[int] | None = None,
    ) -> list[str]:
        """Each prompt's greedy continuation, up to the first of `stops`."""
        loaded = self.loaded
        longest = max(map(len, prompts), default=0)
        # Where both do not fit, the answer gets at most half of the window.
        max_tokens = min(max_tokens, max(self.window - longest, self.window // 2, 1))
        room = max(1, self.window - max_tokens)
        self._warn_of_cuts(sum(len(prompt) > room for prompt in prompts))
        kept = [prompt[-room:] or loaded.prompt_ids("") for prompt in prompts]

        def is_done(ids: list[int]) -> bool:
            text = loaded.tokenizer.decode(ids) if stops else ""
            return any(stop in text for stop in stops)

        def work(batch: list[Ids]) -> list[list[int]]:
            return loaded.generate(batch, max_tokens=max_tokens, stop_ids=stop_ids, is_done=is_done)

        written = self.batcher.map(work, kept, lambda prompt: len(prompt) + max_tokens)
        texts = (
            "".join(text_pieces(loaded.tokenizer, *pair))
            for pair in zip(kept, written, strict=True)
        )
        return [min((text.partition(s)[0] for s in stops), key=len, default=text) for text in texts]

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            warn(
                f"{self.batcher.activity}: {count} prompts lose their start, to fit the model's "
                f"context of {self.window} tokens."
            )


def check_finite(likelihoods: Sequence[Likelihood]) -> None:
    if not all(math.isfinite(likelihood.log_probability) for likelihood in likelihoods):
        raise TreadleError("The model's logits are not finite, so its weights are damaged.")
