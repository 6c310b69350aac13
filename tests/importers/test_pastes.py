"""Files as they arrive when pasted, and files that are damaged."""

import json
import random

import pytest

from support.imports import CANDIDATES, LINGUA, OLMO, PASTES, SAMPLES, write_config
from treadle.errors import InputError
from treadle.importers.convert import import_file
from treadle.importers.detect import FORMATS, read_recipe
from treadle.importers.reading import MAX_BYTES, read_text
from treadle.recipe.overrides import flatten
from treadle.recipe.yaml_files import dump_yaml


def one_line(values):
    return " ".join(dump_yaml(values).split())


def read(folder, text):
    (folder / "pasted.txt").write_text(text, encoding="utf-8")
    return read_recipe(folder / "pasted.txt")


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_paste_reads_like_its_file(tmp_path, sample, name, paste):
    clean = write_config(tmp_path, SAMPLES[sample], name=name)
    assert read(tmp_path, PASTES[paste](clean.read_text())) == read_recipe(clean)


@pytest.mark.parametrize("sample", SAMPLES)
def test_numbers_and_switches_as_strings(tmp_path, sample):
    quoted = json.loads(json.dumps(SAMPLES[sample]), parse_int=str, parse_float=str)
    text = json.dumps(quoted).replace("true", '"True"').replace("false", '"false"')
    assert read(tmp_path, text) == read_recipe(write_config(tmp_path, SAMPLES[sample]))


def test_json_as_people_edit_it(tmp_path):
    text = json.dumps(LINGUA, indent="\t")
    clean = read(tmp_path, text)
    assert read(tmp_path, text.replace("\n}", ",\n}")) == clean
    assert read(tmp_path, "// Mine.\n" + text.replace('"sp"', '" sp "')) == clean
    assert read(tmp_path, text.replace('"', "”")) == clean
    (tmp_path / "wide.json").write_text(text, encoding="utf-16")
    assert read_recipe(tmp_path / "wide.json") == clean


def test_lists_of_sections_survive_a_paste():
    evaluators = [
        {"label": "web", "data": {"datasets": {"a": ["/a.npy", "/b.npy"]}, "drop_last": True}},
        {"label": "piqa", "type": "downstream"},
    ]
    tasks = ["piqa", {"task": "nq_open", "num_fewshot": "5"}, "sciq"]
    olmo, _ = read_text(one_line(OLMO | {"evaluators": evaluators}), "paste", FORMATS)
    lingua, _ = read_text(one_line(LINGUA | {"eval": {"harness": {"tasks": tasks}}}), "p", FORMATS)
    assert olmo["evaluators"] == evaluators
    assert lingua["eval"]["harness"]["tasks"] == tasks


def test_two_readings_are_refused_with_their_place(tmp_path):
    text = one_line({key: value for key, value in OLMO.items() if key != "seed"})
    text = text.replace("drop_last: true", "drop_last: true seed: 3")
    with pytest.raises(InputError, match=rf"column {text.index('seed:') + 1} .* data.seed or seed"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_line(OLMO).replace("seed: 7", "seed: 7 # lucky"), r"where the comment .*# lucky"),
        (one_line(OLMO).replace("rope:", "wings:"), r"takes the key at line 1, .*wings"),
        (json.dumps(LINGUA).replace('"steps"', '"steps": 1, "steps"'), "'steps' is given twice"),
        (json.dumps(LINGUA, indent=1)[:-40], r"not valid JSON: .*line \d+"),
        ("```\na: 1\n```\n```\nb: 2\n```", "line 4 starts a second block"),
        ("[" * 100_000, "32 levels"),
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("".join(f"{' ' * depth}a:\n" for depth in range(40)), "32 levels"),
        ("[" + "0," * 2_000_000 + "0]", "500,000 values"),
        ("a: " + "x" * (3 << 20), "2 MiB limit"),
        (" " * (MAX_BYTES + 1), "32 MiB limit"),
        (one_line(OLMO) + " evaluators:" + " - label: a" * 3000, "2,000 keys"),
        ("", "none of the formats"),
        ("model: {width: 64, layers: 2}", "needs no import"),
        (dump_yaml(OLMO | {"seed": "${seed}"}), "seed: .* circular"),
        (dump_yaml(OLMO | {"optimizer": "adamw"}), "optimizer: should be a section"),
        (json.dumps(LINGUA | {"steps": "many"}), r"steps: should be a number \(got many\)"),
        (json.dumps([*CANDIDATES, None]), "record 6: should be a candidate"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(cli, tmp_path, text, message):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(InputError, match=message) as refusal:
        import_file(tmp_path / "bad.txt", tmp_path / "out")
    assert "bad.txt" in str(refusal.value)
    assert not (tmp_path / "out").exists()


def damage(text, rng):
    pieces = ["|", "| |", "```", "-", " - ", ": ", "#", '"', "'", "[", "}", "\n", "\0", "${", "*a"]
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        end = start + rng.choice([0, 1, 5, 40])
        moved = text[(other := rng.randrange(len(text))) : other + 30]
        text = text[:start] + rng.choice(["", moved, rng.choice(pieces)]) + text[end:] + " "
    return text


def outcome(folder, text):
    (folder / "fuzz.txt").write_text(text, encoding="utf-8")
    try:
        import_file(folder / "fuzz.txt", folder / "out", ["waive=all"], overwrite=True)
    except InputError:
        return "refused"
    return "read"


@pytest.mark.parametrize("count", [250, pytest.param(10_000, marks=pytest.mark.acceptance)])
def test_damaged_pastes_are_read_or_refused(tmp_path, count):
    rng = random.Random(0)
    files = [
        write(one) for one in (*SAMPLES.values(), CANDIDATES) for write in (json.dumps, dump_yaml)
    ]
    pastes = [paste(text) for text in files for paste in PASTES.values()]
    found = {outcome(tmp_path, damage(rng.choice(pastes), rng)) for _ in range(count)}
    assert found == {"read", "refused"}


@pytest.mark.parametrize("count", [250, pytest.param(10_000, marks=pytest.mark.acceptance)])
def test_odd_values_are_read_or_refused(tmp_path, count):
    rng = random.Random(0)
    odd = [
        None,
        0,
        -1,
        0.5,
        1e300,
        10**30,
        True,
        "",
        "x",
        "\ud800",
        [],
        [[]],
        [None],
        {},
        {"a": {}},
    ]
    tables = {one.name: list(one.rules) for one in FORMATS if one.rules}
    keys = {"lingua": "lingua/amaia", "olmo": "OLMo", "arguments": "fine-tuning arguments"}
    found = set()
    for _ in range(count):
        name = rng.choice(list(SAMPLES))
        values = json.loads(json.dumps(SAMPLES[name]))
        for key in rng.sample([*flatten(values), *tables[keys[name]]], 2):
            *parents, last = key.split(".")
            section = values
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            section[last] = json.loads(json.dumps(rng.choice(odd)))
        found.add(outcome(tmp_path, json.dumps(values)))
    assert found == {"read", "refused"}
