"""The recipe that `treadle finetune` trains: defaults that follow from the model and the file."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.data.corpus import open_corpus
from treadle.data.examples.reading import holds_examples, holds_pairs
from treadle.data.examples.source import longest_example, longest_row
from treadle.data.hub_datasets import pin
from treadle.errors import InputError
from treadle.formats.find import find_model
from treadle.hub import is_hub_id
from treadle.planning.resolve import count_steps, resolve
from treadle.planning.vocabulary import recipe_tokenizer
from treadle.recipe.data import DEFAULT_SEQ_LEN, READING_KEYS, Data
from treadle.recipe.overrides import Overrides, apply_overrides, flatten, parse_overrides
from treadle.recipe.schema import Recipe, is_under
from treadle.sections.marks import EDITION
from treadle.tables.formats import TABLE_SUFFIXES, own_suffix

SOURCE = "examples"
_FILE_KEYS = (f"data.sources.{SOURCE}", "data.cache_dir")
_SMALL_FILE = 5000
# With fewer held-out examples than this, the lowest validation loss is mostly chance.
_FEWEST_TO_CHOOSE_BY = 20
_VALIDATIONS = 6


def finetune_recipe(
    model: str,
    file: str,
    overrides: Overrides = (),
    source: Mapping[str, Any] | None = None,
    edition: int = EDITION,
) -> Recipe:
    """Train `model` on a file or hub dataset. `source` holds more keys for it, such as columns."""
    is_dataset = is_hub_id(file) and own_suffix(Path(file)) not in TABLE_SUFFIXES
    keys = {"hub" if is_dataset else "path": file, "kind": "examples", **(source or {})}
    values = {"defaults": edition, "model": {"from": model}, "data": {"sources": {SOURCE: keys}}}
    stated = flatten(parse_overrides(overrides))

    def recipe_with(defaults: Mapping[str, Any]) -> Recipe:
        merged = apply_overrides(apply_overrides(values, defaults), stated)
        return Recipe.from_dict(_read_held_out_alike(merged), origin="finetune")

    if edition > 1 and "objective.name" not in stated:
        if stated.get("objective.teacher"):
            stated["objective.name"] = "distill"
        elif any(is_under(key, ("objective.rewards",)) for key in stated):
            stated["objective.name"] = "grpo"
        elif _has_pairs(Recipe.from_dict(values, _of_data(stated), origin="finetune").data):
            stated["objective.name"] = "dpo"
    recipe = resolve(recipe_with({}))
    stored = find_model(recipe.model.from_ or model, recipe.model.revision)
    tokenizer = recipe_tokenizer(recipe)

    data = recipe.data
    specs = map(recipe.objective.reading, (*data.sources.values(), *data.scored.values()))
    of_examples = [spec for spec in specs if holds_examples(spec, data.cache_dir)]
    longest = max((longest_example(spec, data, tokenizer) for spec in of_examples), default=1)
    most = longest_row(stored.context)
    if edition == 1 and stored.shape.window:  # Its rows stayed within the window.
        most = min(most, stored.shape.window.size)
    if room := recipe.objective.max_tokens:
        longest, most = longest + room, max(most, room + DEFAULT_SEQ_LEN)
    defaults: dict[str, Any] = {"data.seq_len": min(most, 128 * math.ceil(max(longest, 1) / 128))}

    corpus = open_corpus(resolve(recipe_with(defaults)), tokenizer)
    rows = sum(map(len, corpus.sources.values()))
    can_choose = sum(map(len, corpus.validation.values())) >= _FEWEST_TO_CHOOSE_BY
    # Wider models need lower rates: this gives 1e-4 at 135M parameters and 1.5e-5 at 8B.
    rate = 0.06 / stored.shape.width * (5 if recipe.lora else 1)
    is_gentle = recipe.objective.name in ("dpo", "grpo")
    rate /= 10 if is_gentle else 1
    defaults |= {
        "train.epochs": 3 if rows < _SMALL_FILE and not is_gentle else 1,
        "train.batch_size": 8 if rows < _SMALL_FILE else 32,
        "train.final_model": "best" if can_choose else "last",
        "optimizer.lr": float(f"{rate:.2g}"),
        "optimizer.weight_decay": 0.01,
        "schedule.name": "linear",
        "checkpoint.keep": 1,
        "logging.samples": 10,
    }
    if recipe.model.carry.optimizer and recipe.defaults > 1:
        del defaults["optimizer.lr"], defaults["optimizer.weight_decay"]
    steps = count_steps(resolve(recipe_with(defaults)), corpus) or 1
    defaults["eval.every"] = min(200, max(5, math.ceil(steps / _VALIDATIONS)))
    defaults["logging.every"] = 1 if steps < 50 else 10
    return recipe_with(defaults)


def _of_data(stated: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stated.items() if is_under(key, _FILE_KEYS)}


def _has_pairs(data: Data) -> bool:
    spec = data.sources[SOURCE]
    with suppress(InputError):  # Opening the data reports it.
        return holds_pairs(pin(spec), data.cache_dir)
    return False


def _read_held_out_alike(values: dict[str, Any]) -> dict[str, Any]:
    """Give the validation and test data the training file's columns, and its dataset."""
    data = values["data"]
    sources = data.get("sources") if isinstance(data, dict) else None
    training = sources.get(SOURCE) if isinstance(sources, dict) else None
    if not isinstance(training, dict):
        return values
    places = [(data, "validation"), (data, "test")]
    if isinstance(sets := data.get("validation_sets"), dict):
        places += [(sets, name) for name in sets]
    for section, name in places:
        if (given := section.get(name)) is not None:
            spec = given if isinstance(given, dict) else {"path": given}
            place = () if spec.keys() & {"path", "hub"} else ("hub", "config", "revision")
            shared = (*READING_KEYS, *place)
            section[name] = {key: training[key] for key in shared if key in training} | spec
    return values
