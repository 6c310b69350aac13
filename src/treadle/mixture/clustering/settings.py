"""The options of `treadle mix cluster`."""

from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError
from treadle.recipe.data import known_encoding

DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_CLUSTERS = 512


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    clusters: int = 20
    """How many sources to write."""
    model: str = DEFAULT_MODEL
    """The embedding model: a hub id or a folder."""
    field: str | None = None
    """The key or column that holds the text. Default: text, else content."""
    encoding: str | None = None
    """That of the text files, such as cp1254. Default: UTF-8, else the one that is detected."""
    sheet: str | None = None
    """The sheet of an xlsx file. Default: each visible one that has the columns."""
    max_tokens: int | None = None
    """How much of each document's beginning is embedded. Default: the model's usual length."""
    fine: int | None = None
    """How many small clusters are pruned and merged. Default: one per 10 documents, up to 1000."""
    score_field: str | None = None
    """The key or column that holds each document's quality score."""
    min_score: float | None = None
    """Drop the small clusters whose mean score is lower."""
    seed: int = 0
    """Decides where k-means starts."""

    def __post_init__(self) -> None:
        if not 2 <= self.clusters <= MAX_CLUSTERS:
            raise InputError(f"--clusters must be between 2 and {MAX_CLUSTERS}.")
        if self.fine is not None and self.fine < self.clusters:
            raise InputError(f"--fine must be at least --clusters ({self.clusters}).")
        if self.max_tokens is not None and self.max_tokens < 4:
            raise InputError("--max-tokens must be at least 4.")
        try:
            known_encoding(self.encoding or "utf-8")
        except ValueError as error:
            raise InputError(f"--encoding: {error}.") from None
        if self.seed < 0:
            raise InputError("--seed must not be negative.")
        if (self.score_field is None) != (self.min_score is None):
            raise InputError("--score-field and --min-score go together.")

    def of_embedding(self) -> dict[str, Any]:
        return self._flags("field", "encoding", "sheet", "max_tokens", "score_field")

    def of_grouping(self) -> dict[str, Any]:
        return self._flags("clusters", "fine", "min_score", "seed")

    def _flags(self, *names: str) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": getattr(self, name) for name in names}
