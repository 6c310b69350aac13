"""Small models, task files and run descriptions for the tests of evaluating and watching."""

import json
import random

import torch

from support.tiny import WORDS, tiny_recipe
from treadle.formats.hugging_face.writer import write_model
from treadle.model.init import RandomWeights
from treadle.recipe.model import Init, Model
from treadle.run_folder import RunFolder
from treadle.text.tokenizer import load_tokenizer
from treadle.training.hooks.base import RunInfo, StepReport

SHAPE = Model(width=32, layers=2, heads=4, kv_heads=2, ffn=64).shape(vocab_size=257)


def write_random_model(folder, context=512, tokenizer=None):
    """Weights large enough that each logit depends on the context."""
    folder.mkdir()
    tokenizer = tokenizer or load_tokenizer("bytes")
    shape = SHAPE.model_copy(update={"vocab_size": tokenizer.vocab_size})
    weights = RandomWeights(shape, Init(std=0.3), seed=1)
    write_model(folder, shape, weights, tokenizer, context=context)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def hellaswag_rows(count):
    rng = random.Random(0)

    def words():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    return [
        {
            "activity_label": "Pets",
            "ctx_a": f"[header] {words()} [title] {words()}.",
            "ctx_b": words(),
            "endings": [f"[step] {words()}.", words(), f"{words()}  {words()}", f"{words()}!"],
            "label": rng.randrange(4),
        }
        for _ in range(count)
    ]


def run_info(folder, overrides=(), *, start_step=0, rank=0, world_size=1):
    recipe = tiny_recipe(folder, overrides)
    run = RunFolder(folder / "run")
    run.path.mkdir(exist_ok=True)
    return RunInfo(
        recipe, run, SHAPE, recipe.train.steps, start_step, rank, world_size, "cpu", "fp32", None
    )


def step_report(step, seconds=0.1, data_seconds=0.0, is_last=False):
    one = torch.tensor(1.0)
    return StepReport(step, 128 * step, 1e-3, one, one, seconds, data_seconds, is_last)
