"""All the data of a run: its sources, their shares, and what is held out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from treadle.cache import token_cache
from treadle.console import warn
from treadle.data.examples.source import (
    has_chats,
    open_all_examples,
    open_examples,
    warn_about_shared_questions,
)
from treadle.data.hub_datasets import pin
from treadle.data.inputs import total_bytes
from treadle.data.order.shuffle import window_extents
from treadle.data.plugin_sources import with_records_written
from treadle.data.preparing.text_sources import (
    kind_of,
    open_text,
    source_files,
)
from treadle.data.rows import Source
from treadle.data.source_records import survey_source
from treadle.data.splits import held_out_splits, refuse_held_out_splits
from treadle.data.summary import describe_examples, describe_held_out, describe_text, first_lines
from treadle.data.tokens.copies import Copies
from treadle.data.tokens.held_out import Withheld, hold_out_all, hold_out_part
from treadle.data.tokens.manifest import TOKENIZER, find_manifest
from treadle.data.tokens.token_files import closer_digests
from treadle.data.tokens.token_source import Text, TokenSource
from treadle.errors import InputError, RecipeError
from treadle.recipe.data import Data, SourceSpec
from treadle.recipe.schema import Recipe
from treadle.tables.remarks import collected
from treadle.text.chat import ensure_chat_template
from treadle.text.tokenizer import Tokenizer

VALIDATION, TEST = "validation", "test"
_MOST_HASHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, Source]
    weights: dict[str, float]
    """Each source's share of the rows, before any stage."""
    validation: dict[str, Source]
    """By the name of the source that it was taken from, or of its set, or under "validation"."""
    test: dict[str, Source]
    has_examples: bool
    tokens: dict[str, int]
    """How many each source has for training."""
    pins: dict[str, str | bool]
    """Overrides that record the commits of hub datasets, and the choice of BOS, in the recipe."""
    has_bos: bool | None
    """Whether documents begin with BOS. Examples and others' token files do not tell."""
    checks: dict[str, str]
    """Closer hashes of large token files than their fingerprints are. A checkpoint keeps them."""
    summary: list[str]
    """Lines that say what was read from each source, and what was not."""

    def shares(
        self, data: Data, weights: Mapping[str, float] | None, seq_len: int
    ) -> dict[str, float]:
        """Each source's share of the rows, under a stage's weights and length."""
        return _shares(data, self.sources, weights, seq_len)

    def for_prompts(self, tokenizer: Tokenizer, *, from_scratch: bool) -> Tokenizer:
        """The tokenizer to store with the model, so that prompts begin as its training text did.

        A base model that learned to expect BOS goes on getting it.
        """
        if has_chats([*self.sources.values(), *self.validation.values(), *self.test.values()]):
            tokenizer = ensure_chat_template(tokenizer)
        if self.has_bos or (self.has_bos is False and from_scratch):
            return tokenizer.with_bos(self.has_bos)
        return tokenizer


def open_corpus(recipe: Recipe, tokenizer: Tokenizer) -> Corpus:
    """Check the data, tokenize what is raw and not yet cached, and set held-out text aside."""
    with collected() as remarks:
        corpus = _open_corpus(recipe, tokenizer)
    return replace(corpus, summary=[*corpus.summary, *first_lines(remarks)])


def _open_corpus(recipe: Recipe, tokenizer: Tokenizer) -> Corpus:
    data = with_records_written(recipe.data)
    vocab_size = _vocab_size(data, tokenizer, recipe.model.vocab_size)
    keys = {name: f"data.sources.{name}" for name in data.sources}
    specs = {keys[name]: spec for name, spec in data.sources.items()}
    specs |= data.scored
    withholds = {f"data.withhold.{name}": spec for name, spec in data.withhold.items()}
    specs |= withholds
    holds = {}
    for key, spec in specs.items():  # Find every wrong path before tokenizing anything.
        with _about(key):
            specs[key] = pin(spec if key in withholds else recipe.objective.reading(spec))
            holds[key] = kind_of(specs[key], data.cache_dir)
            if key in withholds and holds[key] == "examples":
                raise InputError("this holds questions or chats, and only text can be withheld.")
            if key in keys.values() and data.mask_held_out and spec.path:
                _refuse_held_out_splits(spec, data, holds[key])
    expects_bos = data.bos is None and bool(recipe.model.from_ and tokenizer.adds_bos)
    data = data.model_copy(update={"bos": data.bos or (expects_bos and "text" in holds.values())})
    texts, remarks = {}, {}
    for key in (key for key in specs if holds[key] != "examples"):
        with _about(key), collected() as remarks[key]:
            texts[key] = open_text(specs[key], data, tokenizer, vocab_size, holds[key])
            if expects_bos:
                _check_has_bos(texts[key])
    _check_text_options(data, texts, is_raw="text" in holds.values())

    named = (key for key in (*data.scored, *withholds) if key in texts)
    held = {key: hold_out_all(texts[key]) for key in named}
    if not data.given_validation:
        for key in (key for key in keys.values() if key in texts):
            by_passages = data.validation_by == "passages"
            held[key] = hold_out_part(texts[key], data.validation_fraction, by_passages=by_passages)
    withheld = Withheld(list(held.values()))

    def whole(key: str) -> Source:
        with _about(key):
            if key in texts:
                return _held_out_rows(texts[key], data)
            return open_all_examples(specs[key], data, tokenizer)

    scored = {key: whole(key) for key in data.scored}
    names = list(data.validation_sets) or [VALIDATION]
    named_validation = {
        name: scored[key] for name, key in zip(names, data.given_validation, strict=False)
    }
    test = {TEST: scored[f"data.{TEST}"]} if data.test else {}
    of_examples = {
        name: _less_held_out_files(specs[key], data)
        for name, key in keys.items()
        if key not in texts
    }
    given = list(scored.values())
    splits = open_examples(of_examples, data, tokenizer, given if data.mask_held_out else ())

    sources: dict[str, Source] = {}
    validation: dict[str, Source] = {}
    tokens = {}
    for name, key in keys.items():
        part: Source | None
        if name in splits:
            sources[name], part = splits[name].train, splits[name].validation
            tokens[name] = splits[name].train.token_count
        else:
            rest = withheld.cut_from(texts[key])
            _check_enough(key, texts[key], rest, held[key].text if key in held else None, data)
            copies = withheld.copies_in(rest) if data.mask_held_out else None
            sources[name] = _rows(rest, data, window_extents(len(keys)), copies)
            tokens[name] = rest.tokens
            part = _rows(held[key].text, data) if key in held else None
        if part:
            validation[name] = part

    warn_about_shared_questions([*sources.values()], given)

    summary = []
    trained = {key: sources[name] for name, key in keys.items()}
    held_parts = {keys[name]: part for name, part in validation.items()}
    for key, spec in specs.items():
        part = held_parts.get(key)
        if key in texts:
            read = describe_text(spec, texts[key], holds[key])
        else:
            name = key.removeprefix("data.").removeprefix("sources.")
            spec = of_examples[name] if key in trained else spec
            files = [] if spec.hub else survey_source(spec, data.cache_dir).as_examples()
            main = trained[key] if key in trained else scored[key]
            read = describe_examples(spec, files, [main, part])
        summary.append(f"{key}: {read}{describe_held_out(part)}.")
        summary += [f"  {line}" for line in first_lines(remarks.get(key, ()))]
    return Corpus(
        sources,
        _shares(data, sources, data.weights, data.seq_len),
        validation | named_validation,
        test,
        has_examples="examples" in holds.values(),
        tokens=tokens,
        pins={f"{key}.revision": spec.revision for key, spec in specs.items() if spec.revision}
        | {"data.bos": data.bos or (expects_bos and _has_bos([*texts.values()]) is True)},
        has_bos=_has_bos([texts[key] for key in keys.values() if key in texts]),
        checks=_checks({key: texts[key] for key in texts if holds[key] == "tokens"}, data),
        summary=summary,
    )


def open_held_out(
    spec: SourceSpec, data: Data, tokenizer: Tokenizer, vocab_size: int | None = None
) -> Source:
    """All of `spec`, to be scored. `vocab_size` is the model's, if it exceeds the tokenizer's."""
    spec = pin(spec)
    if (holds := kind_of(spec, data.cache_dir)) == "examples":
        return open_all_examples(spec, data, tokenizer)
    text = open_text(spec, data, tokenizer, _vocab_size(data, tokenizer, vocab_size), holds)
    return _held_out_rows(text, data)


def expects_examples(recipe: Recipe) -> bool:
    """A corpus's `has_examples`, as far as the recipe and the first records of local files tell."""
    data = recipe.data
    for spec in map(recipe.objective.reading, (*data.sources.values(), *data.scored.values())):
        if spec.kind in ("examples", "pairs", "prompts") or spec.names_columns:
            return True
        if spec.kind == "auto" and not spec.hub:
            with suppress(InputError), collected():  # A plan needs no data.
                if kind_of(spec, data.cache_dir) == "examples":
                    return True
    return False


def prepared_tokenizer(recipe: Recipe) -> str | None:
    """The folder of the tokenizer that prepared the first source that `prepare` wrote."""
    for spec in recipe.data.sources.values():
        with suppress(InputError):  # A plan needs no data.
            pairs = (
                p for p in source_files(spec, recipe.data.cache_dir) if p.suffix in (".bin", ".idx")
            )
            for folder in dict.fromkeys(path.parent for path in pairs):
                if find_manifest(folder):
                    return str(folder / TOKENIZER)
    return None


def validation_rows(sources: Mapping[str, Source], max_rows: int | None) -> list[tuple[str, int]]:
    """At most `max_rows` evenly spaced rows: one of each source, and the others by size."""
    sizes = {name: len(sources[name]) for name in sorted(sources)}
    counts = list(sizes.values())
    if max_rows is not None and max_rows < sum(counts):
        floor = int(max_rows >= len(counts))
        spare, rows = max_rows - floor * len(counts), sum(counts) - floor * len(counts)
        bounds = accumulate((count - floor for count in counts), initial=0)
        counts = [floor + b * spare // rows - a * spare // rows for a, b in pairwise(bounds)]
    return [
        (name, number * size // count)
        for (name, size), count in zip(sizes.items(), counts, strict=True)
        for number in range(count)
    ]


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{key}: {error}") from error


def _checks(texts: Mapping[str, Text], data: Data) -> dict[str, str]:
    """`prepare`'s own files have checksums. Others are hashed whole, if that is quickly done."""
    foreign = {key: [f for f in text.files if not f.manifest] for key, text in texts.items()}
    size = total_bytes(file.path for files in foreign.values() for file in files)
    whole = size <= _MOST_HASHED_BYTES
    return {
        f"{key} (by its {how})": digest
        for key, files in foreign.items()
        for how, digest in closer_digests(files, data.cache_dir, whole=whole).items()
    }


def _refuse_held_out_splits(spec: SourceSpec, data: Data, holds: str) -> None:
    """Those that the recipe holds out are cut from training."""
    if holds == "tokens":
        files = source_files(spec, data.cache_dir)
        files = [path for path in files if path.suffix in (".bin", ".npy")] or files
    else:
        files = survey_source(spec, data.cache_dir).dataset_files
    if held_out_splits(files):
        others = (*data.scored.values(), *data.withhold.values())
        named = (path for other in others for path in source_files(other, data.cache_dir))
        held_out = [p.with_suffix(".bin") if p.suffix == ".idx" else p for p in named]
        refuse_held_out_splits(spec.paths, files, token_cache(data.cache_dir), held_out)


def _less_held_out_files(spec: SourceSpec, data: Data) -> SourceSpec:
    """A folder or glob of examples, without the files that are named as held out."""
    held_out = data.scored.values()
    named = {path.resolve() for other in held_out for path in source_files(other, data.cache_dir)}
    files = [] if spec.hub else survey_source(spec, data.cache_dir).as_examples()
    rest = [str(path) for path in files if path.resolve() not in named]
    return spec.model_copy(update={"path": rest}) if 0 < len(rest) < len(files) else spec


def _vocab_size(data: Data, tokenizer: Tokenizer, of_model: int | None) -> int:
    if of_model and data.eos_id is not None and data.eos_id >= of_model:
        raise RecipeError(f"data.eos_id is {data.eos_id}, so model.vocab_size must exceed it.")
    return of_model or max(tokenizer.vocab_size, (data.eos_id or 0) + 1)


def _check_text_options(data: Data, texts: Mapping[str, Text], *, is_raw: bool) -> None:
    """Options that shape raw documents are refused where no document would follow them."""
    manifests = {key: text.files[0].manifest for key, text in texts.items()}
    prepared = {key: manifest for key, manifest in manifests.items() if manifest}
    for key, manifest in prepared.items():
        for option, differs in (
            ("bos", data.bos and manifest.bos_id is None),
            ("eos", not data.eos and manifest.eos_id is not None),
            ("eos_id", data.eos and data.eos_id not in (None, manifest.eos_id)),
        ):
            if differs:
                raise RecipeError(
                    f"{key} was not prepared as data.{option} asks. Prepare it again with that "
                    "option, or leave the key out."
                )
    if (data.bos or not data.eos) and not is_raw and not prepared:
        option = "bos" if data.bos else "eos"
        raise RecipeError(f"data.{option} applies to raw text, and there is none. Leave it out.")
    if data.eos_id is not None and not texts:
        raise RecipeError("data.eos_id does not apply to examples. Leave it out.")


def _check_has_bos(text: Text) -> None:
    if _has_bos([text]) is False:
        raise RecipeError(
            "the base model expects BOS before each document, and these files were prepared "
            "without it. Prepare them with --bos, or set data.bos=false."
        )


def _has_bos(texts: Sequence[Text]) -> bool | None:
    manifests = [manifest for text in texts if (manifest := text.files[0].manifest)]
    return any(manifest.bos_id is not None for manifest in manifests) if manifests else None


def _check_enough(key: str, text: Text, rest: Text, part: Text | None, data: Data) -> None:
    if rest.tokens < 2:
        reason = "holds less than two tokens" if text.tokens < 2 else "holds only held-out text"
        raise InputError(f"{key} {reason}. Give it more text, or validate on other text.")
    if part is not None and part.tokens < 2 and data.validation_fraction != 0:
        warn(f"{key} is too small to hold any of it out for validation.")
    if part is None and rest.tokens < text.tokens:
        cut = text.tokens - rest.tokens
        warn(f"{key}: {cut:,} tokens are also in the held-out data, and are not trained on.")


def _rows(
    text: Text, data: Data, window: int | None = None, copies: Copies | None = None
) -> TokenSource:
    read = copies.among if copies else None
    return TokenSource(text, data.seq_len, masking=data.document_masking, window=window, read=read)


def _held_out_rows(text: Text, data: Data) -> TokenSource:
    if text.tokens < 2:
        raise InputError(f"{text.files[0].path} holds less than two tokens: nothing to score.")
    return _rows(text, data)


def _shares(
    data: Data, sources: Mapping[str, Source], weights: Mapping[str, float] | None, seq_len: int
) -> dict[str, float]:
    def rows(name: str) -> float:
        source = sources[name]
        if weights is None:
            return len(source)
        if data.weights_count == "documents" and isinstance(source, TokenSource):
            return weights[name] * source.text.mean_document_tokens() / seq_len
        return weights[name]

    amounts = {name: rows(name) for name in sources}
    total = math.fsum(amounts.values())
    return {name: amount / total for name, amount in amounts.items()}
