"""The `data` section."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from treadle.errors import RecipeError
from treadle.sections.choices import Choice, PluginName
from treadle.sections.fields import (
    Count,
    CountOrZero,
    LocalPath,
    NonNegative,
    Section,
    Share,
    parse_share,
)
from treadle.sections.marks import Added, Changed, Role

COLUMN_KEYS = ("question", "answer", "context", "system")
READING_KEYS = (*COLUMN_KEYS, "ignore", "chat_template_kwargs", "loss_on")
EXAMPLE_KEYS = (*READING_KEYS, "loop_drills")
DEFAULT_SEQ_LEN = 1024

LossOn = Literal["answers", "all", "completions"]
_Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"there is no encoding '{name}'; try utf-8, utf-16 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(known_encoding)]


class SourceSpec(Choice):
    """Text, token files, or questions and chats. A bare path stands for `{path: ...}`."""

    name_key = "kind"
    built_in_keys = ("encoding", "sheet", "dtype")

    path: Annotated[LocalPath | list[LocalPath] | None, Role.PLACE] = None
    """Files, folders or globs."""
    hub: str | None = None
    """A Hugging Face dataset, instead of `path`."""
    weight: NonNegative | None = None
    """The source's part of the mixture, relative to the others. Default: its size."""
    kind: Literal["auto", "text", "tokens", "examples", "pairs", "prompts"] | PluginName = "auto"
    """What the files hold; `examples` are questions and chats, `pairs` have a
    [chosen and a rejected answer](post-training.md#files-of-pairs), and `prompts` are for the model
    to [answer itself](grpo.md#files-of-prompts). `auto` looks. A
    [plug-in's](plugins.md) source brings keys of its own, and may need no `path`."""
    field: str | None = None
    """The JSON key or column that holds the text. Default: `text`, else `content`."""
    encoding: Annotated[Encoding | None, Role.PLACE] = None
    """That of the text files, such as `cp1254`. Default: UTF-8, else the one that is detected."""
    sheet: Annotated[str | None, Role.PLACE] = None
    """The sheet of an xlsx file. Default: each visible one that has the columns."""
    dtype: Literal["uint16", "uint32"] | None = None
    """The type of the ids in token files without a header. Default: what the vocabulary needs."""
    config: str | None = None
    """The hub dataset's configuration, or `all` to combine them."""
    split: str | None = None
    """The hub dataset's split. Default: `train`."""
    revision: str | None = None
    """The hub dataset's branch, tag or commit. The saved recipe records the commit."""
    limit: Count | None = None
    """Use at most this many documents or examples."""
    question: str | None = None
    """The column of questions, where its name is not a usual one."""
    answer: str | None = None
    """The column of answers."""
    context: str | None = None
    """The column of text that goes before the question."""
    system: str | None = None
    """The column of system messages."""
    ignore: Annotated[_Names | None, Role.PLACE] = None
    """Columns, and keys of messages, that are not read whatever their name."""
    chat_template_kwargs: Annotated[dict[str, JsonValue] | None, Role.PLACE] = None
    """Variables for the chat template, such as `enable_thinking`. A row's own come first."""
    loss_on: LossOn = "answers"
    """For examples: train on the answers and their end-of-turn token, or on every token.
    `completions` is TRL's default: every token of a `messages` column, else the answers."""
    loop_drills: Annotated[Share | None, Added(1, before=None)] = None
    """The part of the training examples that also teach the model to leave a loop."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | list | os.PathLike) else value

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.plugin_name and (self.hub or self.config or self.split or self.revision):
            raise ValueError("a plug-in's source cannot be a hub dataset")
        if bool(self.path) == bool(self.hub) and not self.plugin_name:
            raise ValueError("give either path or hub")
        if self.path and (self.config or self.split or self.revision):
            raise ValueError("config, split and revision apply only to a hub dataset")
        if self.hub and (self.encoding or self.sheet):
            raise ValueError("encoding and sheet apply only to the files of a path")
        if self.loop_drills and self.loss_on != "answers":
            raise ValueError("loop_drills needs loss_on: answers")
        return self

    def as_pairs(self) -> Self:
        if self.answer or self.loop_drills or self.loss_on != "answers":
            raise RecipeError("answer, loss_on and loop_drills do not apply to pairs.")
        return self.model_copy(update={"kind": "pairs"})

    def as_prompts(self) -> Self:
        if self.loop_drills or self.loss_on != "answers":
            raise RecipeError("loss_on and loop_drills do not apply to prompts.")
        return self.model_copy(update={"kind": "prompts"})

    @property
    def names_columns(self) -> bool:
        return any(getattr(self, key) for key in COLUMN_KEYS)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else list(self.path or [])


class InstanceFilter(Section):
    """Give no loss to a training row in which a few tokens repeat over and over, as OLMo does."""

    min_period: Count = 1
    """The fewest tokens of the piece that repeats."""
    max_period: Count = 13
    """The most."""
    max_count: Count = Field(32, ge=3)
    """A row with this many copies of one piece, end to end, is filtered."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_period > self.max_period:
            raise ValueError("min_period must not be above max_period")
        return self


class Data(Section):
    """What the model reads."""

    sources: Annotated[dict[str, SourceSpec], Role.NOT_COMPILED] = Field(min_length=1)
    """The sources, by name."""
    seq_len: Count = DEFAULT_SEQ_LEN
    """Tokens in a row; for examples, the most that one may have."""
    validation: SourceSpec | None = None
    """Held-out data, with the keys of a source. Default: a small part of each source."""
    validation_sets: Annotated[dict[str, SourceSpec], Added(2, before={})] = {}
    """Several sets of held-out data, by name, instead of `validation`. Each has a loss of its own,
    and `val_loss` is the mean of those."""
    validation_fraction: Annotated[float | None, BeforeValidator(parse_share)] = Field(
        None, ge=0, lt=1
    )
    """The part of each source that is held out when there is no `validation`; 0 for none."""
    validation_by: Annotated[Literal["tokens", "passages"], Added(2, before="tokens")] = "tokens"
    """What that part is counted in. By `passages`, every tokenizer holds out the same text."""
    test: SourceSpec | None = None
    """Data that is scored once, with the final model."""
    withhold: Annotated[dict[str, SourceSpec], Added(2, before={})] = {}
    """Further text, by name, that is cut from the sources as held-out text is, and not scored."""
    weights_count: Literal["tokens", "documents"] = "tokens"
    """Whether a weight is a share of the tokens or of the documents."""
    document_masking: bool = False
    """Attend only within each document. Examples never see each other, whatever this says."""
    mask_held_out: Annotated[bool, Added(2, before=False)] = True
    """Give no loss to copies of held-out text that cannot be cut out before training starts."""
    instance_filter: Annotated[InstanceFilter | None, Added(2, before=None)] = None
    max_left_out: Annotated[Share | None, Role.HOUSEKEEPING, Added(2, before=1.0)] = None
    """The part of a source's examples that may be unusable or cut short. Default: a fifth, or
    half while that is under ten rows."""
    bos: Annotated[bool | None, Changed(2, before=False)] = None
    """Put BOS before each raw document. Default: if the tokenizer of `model.from` adds one."""
    eos: bool = True
    """Put the tokenizer's EOS after each raw document."""
    eos_id: CountOrZero | None = None
    """The id that ends a document, where it is not the tokenizer's EOS."""
    cache_dir: Annotated[LocalPath | None, Role.HOUSEKEEPING] = None
    """Where raw files are kept once tokenized. Default: $TREADLE_CACHE, else ~/.cache/treadle."""

    @property
    def given_validation(self) -> dict[str, SourceSpec]:
        """The validation data that is no part of a source, by its key in the recipe."""
        if self.validation:
            return {"data.validation": self.validation}
        return {f"data.validation_sets.{name}": spec for name, spec in self.validation_sets.items()}

    @property
    def scored(self) -> dict[str, SourceSpec]:
        """That, and the test data."""
        return self.given_validation | ({"data.test": self.test} if self.test else {})

    @property
    def weights(self) -> dict[str, float] | None:
        """By source. None if the sources mix by size."""
        stated = {name: s.weight for name, s in self.sources.items() if s.weight is not None}
        return stated or None

    @model_validator(mode="after")
    def _usable_weights(self) -> Self:
        unweighted = [name for name, source in self.sources.items() if source.weight is None]
        if unweighted and len(unweighted) < len(self.sources):
            raise ValueError(f"give every source a weight, or none; '{unweighted[0]}' has none")
        if not unweighted and not any(source.weight for source in self.sources.values()):
            raise ValueError("every source has weight 0; at least one must be positive")
        if self.validation and self.validation_sets:
            raise ValueError("give validation or validation_sets, not both")
        given = "validation_sets" if self.validation_sets else "validation"
        if self.given_validation and self.validation_fraction is not None:
            raise ValueError(f"give {given} or validation_fraction, not both")
        if self.given_validation and self.validation_by != "tokens":
            raise ValueError(f"give {given} or validation_by, not both")
        if any(spec.loop_drills for spec in self.scored.values()):
            raise ValueError("loop_drills applies to sources, not to validation or test data")
        return self
