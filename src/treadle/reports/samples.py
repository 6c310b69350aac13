"""What the final model writes: continuations of held-out text, and answers before and after."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import psutil
import torch

from treadle.console import note
from treadle.data.corpus import Corpus
from treadle.data.examples.example import Example
from treadle.data.examples.source import ExampleSource
from treadle.data.rows import Source
from treadle.devices.choice import is_out_of_memory, pick_device, pick_dtype
from treadle.errors import InputError
from treadle.files import to_json
from treadle.formats.find import StoredModel, find_model
from treadle.inference.loading import LoadedModel, fastest_dtype, text_pieces
from treadle.model.build import build_model
from treadle.model.generate import Sampling
from treadle.ownership import write_output
from treadle.recipe.schema import Recipe
from treadle.reports.tables import write_csv
from treadle.run_folder import RunFolder
from treadle.text.chat import plain_ids, prompt_ids, reply_stop_ids
from treadle.text.messages import message_text
from treadle.text.tokenizer import Tokenizer

_PROMPT_TOKENS = 48
_CONTINUATION_TOKENS = 96
_LONGEST_ANSWER = 512
_ROOM_TO_WORK = 1.25
_NO_END = " [no end after"
_CUT_OFF = _NO_END + " {} tokens]"

T = TypeVar("T")


def write_samples(recipe: Recipe, folder: RunFolder, corpus: Corpus) -> None:
    """Write `samples.json` from `model/`, and for examples `answers.csv` and `held_out.jsonl`."""
    held_out = list((corpus.validation or corpus.test).values())
    examples = [source.examples() for source in held_out if isinstance(source, ExampleSource)]
    if examples:
        lines = (to_json(example.as_row()) + "\n" for example in chain(*examples))
        write_output(folder.held_out, "".join(lines))
    count = recipe.logging.samples
    questions = _spread(examples, count)
    texts = [source for source in held_out if not isinstance(source, ExampleSource)]
    openings = _spread([_openings(source, count, recipe.data.seq_len) for source in texts], count)
    if not questions and not openings:
        return
    try:
        samples = _generate(recipe, find_model(folder.model), questions, openings)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        note("The report has no samples, because the model does not fit on one device.")
        return
    write_output(folder.samples, to_json(samples, indent=2) + "\n")
    if answers := samples.get("answers"):
        write_csv(folder.answers, list(answers[0]), (list(a.values()) for a in answers))
        note(f"Answers to {len(answers)} held-out questions: {folder.answers}")
        if endless := sum(_NO_END in answer["after"] for answer in answers):
            note(f"{endless} of them did not end.")


def _generate(
    recipe: Recipe, final: StoredModel, questions: list[Example], openings: list[list[int]]
) -> dict[str, list[dict[str, Any]]]:
    tokenizer = final.load_tokenizer()
    loaded = _load(recipe, final, tokenizer)
    samples = {"samples": _continue(loaded, openings, recipe)} if openings else {}
    if not questions:
        return samples
    after = _answer(loaded, questions, recipe)
    del loaded  # One model at a time.
    before: Sequence[str | None] = [None] * len(questions)
    if recipe.model.from_:
        try:
            base = find_model(recipe.model.from_, recipe.model.revision)
            before = _answer(_load(recipe, base, tokenizer), questions, recipe)
        except InputError:
            note(f"{recipe.model.from_} is no longer at hand, so no answer of its is shown.")
    samples["answers"] = [
        {
            "row": example.place.number,
            "question": _as_asked(example),
            "reference": message_text(example.messages[-1]),
            "before": old,
            "after": new,
        }
        for example, old, new in zip(questions, before, after, strict=True)
    ]
    return samples


def _load(recipe: Recipe, stored: StoredModel, tokenizer: Tokenizer) -> LoadedModel:
    device = pick_device(recipe.train.device)
    asked = recipe.train.precision
    dtype = fastest_dtype(stored.shape, device) if asked == "auto" else pick_dtype(device, asked)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    else:
        free = psutil.virtual_memory().available
    if stored.shape.parameters * dtype.itemsize * _ROOM_TO_WORK > free:
        raise MemoryError
    model = build_model(stored.shape, stored.weights(), device, dtype)
    return LoadedModel(model, tokenizer, stored)


def _spread(groups: Iterable[Sequence[T]], count: int) -> list[T]:
    """Up to `count` items, from each group in turn and from all along each."""
    thinned = [group[:: max(1, len(group) // count)] for group in groups] if count else []
    in_turn = chain.from_iterable(zip_longest(*thinned))
    return list(islice((item for item in in_turn if item is not None), count))


def _openings(source: Source, count: int, seq_len: int) -> list[list[int]]:
    rows = (source.row(index) for index in _spread([range(len(source))], count))
    return [row.tokens[: min(_PROMPT_TOKENS, max(1, seq_len // 4))].tolist() for row in rows]


def _continue(
    loaded: LoadedModel, openings: list[list[int]], recipe: Recipe
) -> list[dict[str, Any]]:
    length = max(1, min(_CONTINUATION_TOKENS, recipe.data.seq_len - max(map(len, openings))))
    sampling = Sampling(temperature=0.8, top_k=50, seed=recipe.seed)
    written = loaded.generate(openings, max_tokens=length, sampling=sampling)
    return [
        {
            "prompt": loaded.tokenizer.decode(opening),
            "text": "".join(text_pieces(loaded.tokenizer, opening, new)),
        }
        for opening, new in zip(openings, written, strict=True)
    ]


def _answer(loaded: LoadedModel, questions: list[Example], recipe: Recipe) -> list[str]:
    tokenizer = loaded.tokenizer
    prompts = [_prompt(tokenizer, example) for example in questions]
    references = tokenizer.encode_batch([message_text(e.messages[-1]) for e in questions])
    length = min(_LONGEST_ANSWER, 64 + max(map(len, references)))
    if questions[0].task:  # As in the validation.
        length = recipe.objective.max_tokens or _LONGEST_ANSWER
    stop_ids = {*reply_stop_ids(tokenizer), *loaded.stop_ids}
    return [
        tokenizer.decode(new).strip() + (_CUT_OFF.format(length) if len(new) == length else "")
        for new in loaded.generate(prompts, max_tokens=length, stop_ids=stop_ids)
    ]


def _prompt(tokenizer: Tokenizer, example: Example) -> list[int]:
    if example.is_plain:
        start = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        return plain_ids(tokenizer, example.messages[0]["content"]) or start
    return prompt_ids(tokenizer, example.messages[:-1], example.variables)


def _as_asked(example: Example) -> str:
    turns = example.messages[:-1]
    if len(turns) == 1:
        return message_text(turns[0])
    return "\n\n".join(f"{turn['role']}: {message_text(turn)}" for turn in turns)
