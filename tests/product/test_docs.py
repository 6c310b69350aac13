"""The README and the docs: every command parses, every YAML block is valid, and the commands run.

They run in a folder of tiny stand-ins for the files and models that the pages name.
"""

import io
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest

import treadle
from support.campaigns import write_campaign
from support.docs import PAGES, Piece, pieces
from support.evals import hellaswag_rows, write_rows
from support.imports import TRAINING_ARGUMENTS, write_config
from support.pairs import write_pairs
from support.paths import ROOT
from support.public import commands, flags
from support.questions import QWEN_STYLE, sums, write_csv, write_jsonl, write_model
from support.runs import metrics
from support.searches import write_search
from support.tiny import tiny_recipe, write_corpus
from treadle.campaign.grid.definition import Campaign
from treadle.cli.main import build_app
from treadle.importers.changes import RELOCATE, WAIVE
from treadle.ladder.definition import Ladder
from treadle.mixture.definition import Search
from treadle.recipe.overrides import apply_overrides
from treadle.recipe.validation import dotted_keys
from treadle.recipe.yaml_files import dump_yaml, parse_yaml

pytestmark = pytest.mark.xdist_group("docs")

# What a page says, and what runs in its place.
STAND_INS = {
    r"HuggingFaceTB/SmolLM2-135M(-Instruct)?|\bMODEL\b": "./model",
    r"--task hellaswag\b": "--task hellaswag=hellaswag.jsonl",
    r"(?<=train\.)(steps|tokens|epochs)=[\w.]+(?= )": "steps=8",
    r"(?<=average\.every=)\d+": "1",
    r"--slurm\b(?!.*--dry-run)": "--slurm --dry-run",
    r"--nproc \d+": "--nproc 2",
    r"/scratch/|/mnt/data": "./",
    r"\bRUN\b|(?<=rows )run": "runs/a",
    r"(?<=report runs/a )longer": "runs/b",
    r"--tokenizer tok (?=.*--slurm)": "--tokenizer bytes ",
    r"(?<=import config.yaml --out )recipe.yaml": "imported.yaml",
}
LONG = re.compile(r"campaign (?!.*--dry-run)|mix search|--nproc|final\.yaml")
# They take long. tests/{mixture,ladder,study,importers} and test_doctor.py run them.
ELSEWHERE = re.compile(
    r"doctor|treadle study|mix cluster|examples/(?!plugins)|ladder run (?!.*--dry-run)|target\.yaml"
)
GROUPS = ("campaign", "mix", "ladder")
ANY_RECIPE = {"model": {"from": "a/model"}, "data": {"sources": {"text": "text"}}}


def every(*kinds):
    found = [(page, piece) for page in PAGES for piece in pieces(page) if piece.kind in kinds]
    return [pytest.param(piece, id=f"{page}: {piece.text[:50]}") for page, piece in found]


def is_key(key, command):
    known = [*dotted_keys(treadle.Recipe), RELOCATE, WAIVE, "KEY"]
    if command.startswith(("campaign", "mix", "import")):
        known += [*dotted_keys(Campaign), *dotted_keys(Search)]
    if command.startswith("ladder"):
        known += dotted_keys(Ladder)
    patterns = (re.escape(one).replace("NAME", r"[\w-]+") for one in known)
    return any(re.fullmatch(rf"(grid\.)?{pattern}", key) for pattern in patterns)


@pytest.mark.parametrize("piece", every("command", "refused", "mention"))
def test_a_command_has_real_flags_and_keys(piece):
    words, known = piece.words, commands()
    if piece.kind != "mention":
        build_app().parse_args(words, exit_on_error=False, print_error=False)
    if words[0] in ("--help", "--version", "COMMAND", *GROUPS) and len(words) <= 2:
        assert len(words) == 1 or words[0] == "COMMAND" or " ".join(words) in known
        return
    command = words[0] if words[0] in known else " ".join(words[:2])
    for before, word in pairwise(words):
        name, is_pair, _ = word.partition("=")
        if word.startswith("--"):
            assert name in {"--help", *flags(known[command])}
        elif is_pair and not before.startswith("--") and "--plugin" not in words:  # It adds keys.
            assert is_key(name, command), name


@pytest.mark.parametrize("piece", every("yaml"))
def test_a_yaml_block_is_valid(piece, tmp_path):
    """A block may show just a few keys, and is completed with the required ones."""
    values = parse_yaml(piece.text, "the block")
    if values.keys() <= treadle.Recipe.model_fields.keys():
        values["data"] = ANY_RECIPE["data"] | values.get("data", {})
        treadle.Recipe.from_dict(ANY_RECIPE | values)
        return
    if not isinstance(values.get("recipe"), dict):
        values["recipe"] = ANY_RECIPE
    if values.keys() <= Campaign.model_fields.keys():
        (tmp_path / "block.yaml").write_text(dump_yaml(values))
        Campaign.load(tmp_path / "block.yaml")
    elif values.keys() <= Ladder.model_fields.keys():
        (tmp_path / "block.yaml").write_text(dump_yaml(values))
        Ladder.load(tmp_path / "block.yaml")
    else:
        Search.from_dict({"targets": {"text": "text"}, "budget": 1} | values)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    import openpyxl

    folder = tmp_path_factory.mktemp("stand-ins")
    texts = "data/a novels/a raw/a german english held-out/german held-out/english"
    for seed, name in enumerate(texts.split()):
        (folder / name).parent.mkdir(exist_ok=True)
        write_corpus(folder / f"{name}.jsonl", documents=30, seed=seed)
    packed = pa.compress((folder / "raw/a.jsonl").read_bytes(), "zstd", asbytes=True)
    (folder / "raw/a.jsonl.zst").write_bytes(packed)
    (folder / "notes.txt").write_text("The cat slept under the tree.")
    (folder / "emma.txt").write_text("".join(f"Emma took walk {n}.\n\n" for n in range(300)))
    write_pairs(folder / "pairs.jsonl", 10)
    write_rows(folder / "hellaswag.jsonl", hellaswag_rows(3))
    write_csv(folder / "quiz.csv", sums(3))
    write_jsonl(folder / "train.jsonl", [{"question": q, "answer": a} for q, a in sums(12)])
    write_jsonl(folder / "test.jsonl", [{"question": "1+1?", "answer": "Two.\n#### 2"}])
    workbook = openpyxl.Workbook()
    for row in [("question", "answer"), *sums(12)]:
        workbook.active.append(row)
    workbook.save(folder / "faq.xlsx")
    shares = [(f"r{n}", n, 9 - n) for n in range(9)]
    write_csv(folder / "mixtures.csv", shares, header=("run", "web", "code"))
    write_csv(folder / "scores.csv", shares, header=("run", "wiki", "code"))
    write_csv(folder / "sizes.csv", [("web", "1T"), ("code", "1T")], header=("source", "tokens"))
    runs = [(f"{n}M", f"{d}B", 2 + 1 / n + 1 / d) for n in (1, 2, 4, 8) for d in (1, 2, 4)]
    for name in ("results.csv", "planned.csv"):
        write_csv(folder / name, runs, header=("parameters", "tokens", "loss"))
    places = {"model_name_or_path": "./model", "train_file": "/old/data/train.jsonl"}
    write_config(
        folder, TRAINING_ARGUMENTS, places | {"max_steps": 2, "report_to": []}, "config.yaml"
    )
    shutil.copytree(ROOT / "examples/plugins", folder / "examples/plugins")
    write_search(folder)
    write_campaign(folder / "sweep.yaml", recipe="base.yaml", grid={"optimizer.lr": [0.01, 0.02]})
    write_model(folder / "model", QWEN_STYLE)
    recipe = tiny_recipe(folder, ["train.steps=5", "schedule.warmup_steps=1"])
    for name in ("recipe.yaml", "base.yaml"):
        (folder / name).write_text(recipe.to_yaml())
    treadle.train(recipe, folder / "runs/a")
    shutil.copytree(folder / "runs/a", folder / "runs/b")
    return folder


def stood_in(text):
    for pattern, replacement in STAND_INS.items():
        text = re.sub(pattern, replacement, text)
    return text


def write_small(path, text):
    """A recipe as the page has it, but for its sizes."""
    values = parse_yaml(stood_in(text), path)
    if "model" in values:
        values = apply_overrides(
            values, {"data.seq_len": 32, "train.batch_size": 2, "train.steps": 5}
        )
        if "from" not in values["model"]:
            values["model"] |= {"width": 32, "layers": 1}
        if "diloco" in values:
            values["diloco"] |= {"every": 5}
    Path(path).write_text(dump_yaml(values))


def run_page(page, cli, *, long):
    """In the page's order. The README's table of jobs counts too."""
    for piece in pieces(page):
        is_whole = piece.kind == "command" or (piece.kind == "mention" and page == "README")
        if piece.kind == "yaml" and (named := re.match(r"# (\w+\.yaml)\n", piece.text)):
            if named[1] != "search.yaml":  # Its pool is real text.
                write_small(named[1], piece.text)
        elif piece.kind == "shell" and long:
            subprocess.run(["sh", "-ec", stood_in(piece.text)], check=True)
        elif piece.kind == "python" and (named := re.match(r"# (\w+\.py)\n", piece.text)):
            Path(named[1]).write_text(piece.text)
        elif piece.kind == "python":
            exec(stood_in(piece.text), {})
        elif is_whole and not ELSEWHERE.search(piece.text):
            command = Piece("command", stood_in(piece.text + " "))
            if LONG.search(" ".join(command.words)) and not long:
                continue
            outcome = cli(*command.words)
            assert outcome.code == 0, f"{piece.text}\n{outcome.err}"
            if redirected := re.search(r" > (\S+)", command.text):
                write_small(redirected[1], outcome.out)


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))


def pages_with(pattern):
    runnable = ("command", "python")
    return [
        page
        for page in PAGES
        if any(piece.kind in runnable and pattern.search(piece.text) for piece in pieces(page))
    ]


@pytest.mark.parametrize("page", pages_with(re.compile("treadle")))
def test_a_pages_short_commands_run(workplace, cli, page):
    run_page(page, cli, long=False)


@pytest.mark.acceptance
@pytest.mark.parametrize("page", pages_with(LONG))
def test_a_pages_long_commands_run(workplace, cli, page):
    run_page(page, cli, long=True)


def test_the_example_hook_does_what_the_page_says(workplace, cli):
    (code,) = (each.text for each in pieces("plugins") if each.text.startswith("# patience.py"))
    Path("patience.py").write_text(code)
    stuck = ["optimizer.lr=1e-30", "eval.every=1", "hooks.patience.validations=2"]
    result = cli("train", "recipe.yaml", *stuck, "--plugin=patience.py", "--out=run", "--json").json
    assert (result["steps"], result["reason"]) == (3, "the validation loss has stopped falling")
    assert metrics(Path("run"), "best_val_loss") == [result["val_loss"]] * 3
