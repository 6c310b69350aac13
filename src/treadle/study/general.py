"""Text that no run trains on, whose loss shows what the study has cost in general ability."""

from itertools import islice
from pathlib import Path

from treadle.data.preparing.documents import read_passages, text_files
from treadle.data.preparing.passages import LONGEST_WHOLE
from treadle.data.preparing.text_sources import kind_of
from treadle.data.source_records import survey_source
from treadle.files import to_json
from treadle.ownership import write_output
from treadle.recipe.data import SourceSpec

_PASSAGES, _ONE_IN = 32, 10


def general_sample(general: Path | None) -> list[str]:
    """Every tenth of its first passages. Nothing of token files, or of a single passage."""
    if general is None or kind_of(spec := SourceSpec(path=str(general))) != "text":
        return []
    passages = islice(read_passages(text_files(survey_source(spec))), 1, None, _ONE_IN)
    return [one.text for one in islice(passages, _PASSAGES) if len(one.text) <= LONGEST_WHOLE]


def write_held_out(sample: list[str], path: Path) -> str:
    """Return what the report calls it. Python's reference is prose that every machine has."""
    from pydoc_data.topics import topics

    texts = sample or [topics[name][:1500] for name in sorted(topics)[:_PASSAGES]]
    write_output(path, "".join(to_json({"text": text}) + "\n" for text in texts))
    return "a held-out part of the general text" if sample else "Python's language reference"
