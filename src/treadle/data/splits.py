"""Telling by their names that a dataset's held-out splits lie among its training files."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from treadle.data.inputs import expand_paths
from treadle.errors import InputError
from treadle.tables.remarks import some_of

_SPLIT = re.compile(
    r"(?P<lead>.*?[._-])??"
    r"(?:(?P<train>train|training)|test|dev|val|valid|validation|eval|holdout|heldout)"
    r"(?:set)?(?![a-z ])"
)


def held_out_splits(files: Sequence[Path]) -> list[Path]:
    """The held-out files that lie beside training files.

    Such as `c4-validation.00.gz` beside `c4-train.00.gz`, or `test/a/b` beside `train/c`.
    """
    if not files:
        return []
    depth = len(os.path.commonprefix([path.parent.parts for path in files]))  # noqa: RUF071
    splits = {}
    for path in files:
        matches = (_SPLIT.match(part.lower()) for part in reversed(path.parts[depth:]))
        if split := next(filter(None, matches), None):
            splits[path] = split
    leads = {split["lead"] for split in splits.values() if split["train"]}
    leads |= {None} if leads else set()
    return [path for path, split in splits.items() if not split["train"] and split["lead"] in leads]


def refuse_held_out_splits(
    inputs: Sequence[str | os.PathLike[str]],
    data: Sequence[Path],
    outside: Path,
    held_out: Collection[Path] = (),
) -> None:
    """Refuse a folder or glob that has them among its `data`, unless they are also `held_out`.

    One that is an input of its own is meant.
    """
    is_data, meant, mixed = set(data).__contains__, {path.resolve() for path in held_out}, []
    for name in inputs:
        own = [*filter(is_data, expand_paths([name], outside=outside))]
        mixed += (splits := held_out_splits(own))
        meant |= {path.resolve() for path in set(own).difference(splits)}
    if unmeant := [path for path in mixed if path.resolve() not in meant]:
        raise InputError(
            f"{some_of(inputs, 3)} holds several splits, and a run would train on "
            f"{some_of(unmeant, 3)}. Name only the training files, and hold the others out as "
            "data.validation and data.test. To train on them, name them too."
        )
