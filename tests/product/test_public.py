"""public.txt lists what the manual and `--help` show. A line that was released stays."""

from pathlib import Path

import pytest

from support.public import public_names
from support.stored import ARCHIVES, unpack

LISTED = set(Path(__file__).with_name("public.txt").read_text().splitlines())
# They run in a stored project.
PRINTERS = {
    "plan": "plan plain.yaml --lr-at 1",
    "inspect": "inspect sums.csv",
    "eval": "eval base --task loss=target.jsonl",
    "campaign status": "campaign status campaign",
    "campaign replay": "campaign replay campaign.yaml table.csv",
    "mix fit": "mix fit --mixtures mixtures.csv --scores scores.csv --predict mixtures.csv",
    "ladder fit": "ladder fit sizes.csv --predict sizes.csv",
    "train": "train base.yaml --out base",
}


def test_nothing_public_has_gone():
    gone = {line for line in LISTED if not line.startswith("json: ")} - public_names()
    assert not gone, "Users rely on these:\n" + "\n".join(sorted(gone))


def test_everything_public_is_listed():
    new = public_names() - LISTED
    assert not new, "Document these, and add them to public.txt:\n" + "\n".join(sorted(new))


def keys_in(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {k for key, item in items for k in (prefix + key, *keys_in(item, f"{prefix}{key}."))}


@pytest.mark.parametrize("command", PRINTERS)
def test_json_results_keep_their_keys(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(unpack(ARCHIVES[-1], tmp_path))
    Path("table.csv").write_text("optimizer.lr,seed,horizon,val_loss\n0.01,1,4,3\n0.03,1,4,2\n")
    Path("mixtures.csv").write_text("run,a,b\n" + "".join(f"r{n},{n},{9 - n}\n" for n in range(9)))
    Path("scores.csv").write_text("run,loss\n" + "".join(f"r{n},{n * n}\n" for n in range(9)))
    runs = (f"{n}M,{d}B,{2 + 1 / n + 1 / d}\n" for n in (1, 2, 4, 8) for d in (1, 2, 4))
    Path("sizes.csv").write_text("parameters,tokens,loss\n" + "".join(runs))
    start = f"json: {command}: "
    pinned = {line.removeprefix(start) for line in LISTED if line.startswith(start)}
    assert pinned
    assert pinned <= keys_in(cli(*PRINTERS[command].split(), "--json").json)
