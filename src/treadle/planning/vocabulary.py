"""A recipe's tokenizer, and the rows of the embedding that it needs."""

import math
import os

from treadle.console import note, warn
from treadle.data.corpus import Corpus
from treadle.data.tokens.token_source import TokenSource
from treadle.errors import RecipeError
from treadle.formats.find import StoredModel
from treadle.recipe.schema import Recipe
from treadle.text.chat import prompt_ids, reply_stop_ids
from treadle.text.other_template import warn_about_missing_tokens, with_template_of
from treadle.text.tokenizer import Tokenizer, load_tokenizer

_ROW_MULTIPLE = 64
_MOST_NAMED = 8


def recipe_tokenizer(recipe: Recipe, rows: int | None = None) -> Tokenizer:
    """The tokenizer of a recipe that names one, as training uses it.

    `rows` stands in for `model.vocab_size` until that is resolved.
    """
    named = load_tokenizer(recipe.tokenizer or "bytes", recipe.tokenizer_revision)
    tokenizer, rows = with_recipe_tokens(named, recipe), recipe.model.vocab_size or rows
    return tokenizer.less_placeholders(rows) if rows else tokenizer


def with_recipe_tokens(tokenizer: Tokenizer, recipe: Recipe) -> Tokenizer:
    """Set `chat_template`, and add `special_tokens`.

    Those that open or end a turn are the template's alone.
    """
    tokenizer = with_template_of(tokenizer, recipe.chat_template)
    texts = recipe.special_tokens
    added = tokenizer.with_tokens(texts)
    if recipe.chat_template:
        warn_about_missing_tokens(added)
    if not texts or not added.chat_template:
        return added
    prompts = [prompt_ids(added, [{"role": "user", "content": text}]) for text in "ab"]
    framing = {*os.path.commonprefix(prompts), *reply_stop_ids(added)}  # noqa: RUF071
    return tokenizer.with_tokens(texts, [t for t in texts if added.added_tokens[t] in framing])


def as_identified(tokenizer: Tokenizer, recipe: Recipe) -> Tokenizer:
    """The tokenizer that a run's size and identity rest on.

    Runs of the first edition were sized without the side files' tokens. Their data's fingerprints
    tell whether they met any.
    """
    is_first = recipe.defaults == 1 and not recipe.special_tokens
    return tokenizer.without(tokenizer.from_side_files) if is_first else tokenizer


def new_ids(recipe: Recipe, tokenizer: Tokenizer, base: StoredModel) -> range:
    """The tokens that the recipe adds, or that lie beyond the base model's rows."""
    known = tokenizer.vocab_size
    if recipe.special_tokens:
        known = load_tokenizer(recipe.tokenizer or "bytes", recipe.tokenizer_revision).vocab_size
    return range(min(known, base.shape.vocab_size), tokenizer.vocab_size)


def warn_about_unwritten(tokenizer: Tokenizer, new: range, corpus: Corpus) -> None:
    """Raw text cannot write a special token, so the new ones of a user's tokenizer stay unused."""
    markup = tokenizer.special_tokens.keys() - tokenizer.control_tokens.keys()
    unwritten = [text for text in tokenizer.added_from(new.start) if text in markup]
    if unwritten and any(isinstance(source, TokenSource) for source in corpus.sources.values()):
        warn(
            f"In raw text, {', '.join(unwritten[:_MOST_NAMED])} stays ordinary text. To train it "
            "as a token there, name it in special_tokens."
        )


def rows_to_train(
    recipe: Recipe, tokenizer: Tokenizer, corpus: Corpus, base: StoredModel
) -> list[int]:
    """For LoRA: the new tokens, and the added ones in the data whose rows were never trained."""
    from treadle.formats.token_rows import untrained_rows

    new, met = new_ids(recipe, tokenizer, base), set[int | None]()
    for source in corpus.sources.values():
        if isinstance(source, TokenSource):  # Too large to look through.
            met |= {tokenizer.bos_id, tokenizer.eos_id, recipe.data.eos_id}
            met |= {*tokenizer.added_tokens.values()} - {*tokenizer.special_tokens.values()}
        else:
            for row in (row for index in range(len(source)) for row in source.row(index).group):
                met.update(row.tokens.tolist(), row.targets.tolist())
    suspects = [id_ for id_ in tokenizer.added_tokens.values() if id_ in met and id_ < new.start]
    ids = [*(untrained_rows(base.weights(), base.shape, suspects) if suspects else ()), *new]
    if ids:
        names = ", ".join(str(tokenizer.backend.id_to_token(id_)) for id_ in ids[:_MOST_NAMED])
        more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
        note(f"LoRA also trains the rows of the new or untrained tokens {names}{more}.")
    return ids


def default_vocab_size(recipe: Recipe, base: StoredModel | None) -> int:
    """The base model's rows, or as many as the tokenizer needs."""
    rows = base.shape.vocab_size if base else 0
    tokenizer = as_identified(recipe_tokenizer(recipe, rows), recipe)
    if tokenizer.vocab_size <= rows:
        return rows
    # A larger vocabulary of ordinary tokens is more often the wrong one than an extended one.
    if base and len(tokenizer.added_from(rows)) < tokenizer.vocab_size - rows:
        raise RecipeError(
            f"The tokenizer {recipe.tokenizer} has {tokenizer.vocab_size} tokens, and {base.name} "
            f"only {rows}. Use the model's own tokenizer. If this one extends it, set "
            f"model.vocab_size={tokenizer.vocab_size}, and the embedding grows."
        )
    return _ROW_MULTIPLE * math.ceil(tokenizer.vocab_size / _ROW_MULTIPLE)
