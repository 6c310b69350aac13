import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.paths import ROOT
from treadle import Recipe, RecipeError
from treadle.recipe.overrides import apply_overrides
from treadle.recipe.reference import reference
from treadle.recipe.starters import starter_recipes
from treadle.recipe.validation import dotted_keys
from treadle.recipe.yaml_files import parse_yaml
from treadle.sections.fields import parse_count

SMALLEST = "model: {width: 64, layers: 2}\ndata:\n  sources:\n    text: données\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(extra="", *overrides, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes((SMALLEST + extra).encode(encoding))
        return Recipe.load(tmp_path / "recipe.yaml", overrides)

    return write_and_load


def test_overrides_beat_the_file_and_exponents_are_numbers(load):
    """Seen in other trainers: 1e-4 is read as text, or a mistyped key is ignored."""
    recipe = load("optimizer: {lr: 1e-4, eps: 1e-6}\ntrain: {tokens: 1.5B}", "optimizer.eps=3e-4")
    assert (recipe.optimizer.lr, recipe.optimizer.eps, recipe.train.tokens) == (
        1e-4,
        3e-4,
        1_500_000_000,
    )


def test_an_override_replaces_the_files_alternative(load):
    recipe = load(
        "train: {tokens: 1B}\nschedule: {warmup_fraction: 0.1}",
        "train.steps=5",
        "schedule.warmup_steps=1",
    )
    assert (recipe.train.tokens, recipe.schedule.warmup_fraction) == (None, None)


def test_another_model_or_tokenizer_drops_the_old_ones_commit(load):
    pinned = load("tokenizer: a/b\ntokenizer_revision: v1")
    assert pinned.with_overrides(["tokenizer=a/b"]).tokenizer_revision == "v1"
    assert pinned.with_overrides(["tokenizer=a/c"]).tokenizer_revision is None
    assert (
        pinned.with_overrides(["tokenizer_revision=v2", "tokenizer=a/c"]).tokenizer_revision == "v2"
    )


def test_paths_are_relative_to_the_file_or_in_overrides_to_the_working_folder(load, tmp_path):
    recipe = load("tokenizer: ./tok", "data.validation=a b #1/*.txt", "data.sources.text.weight=2")
    assert recipe.tokenizer == str(tmp_path / "tok")
    assert recipe.data.sources["text"].path == str(tmp_path / "données")
    assert recipe.data.validation.path == str(Path.cwd() / "a b #1/*.txt")
    assert load("tokenizer: owner/name").tokenizer == "owner/name"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_as_any_editor_saves_it(load, encoding):
    assert load("seed: 3\r\n", encoding=encoding) == load("seed: 3")


def test_json_with_tabs_is_a_recipe(load, tmp_path):
    recipe = load()
    (tmp_path / "recipe.json").write_text(json.dumps(recipe.to_dict(), indent="\t"))
    assert Recipe.load(tmp_path / "recipe.json") == recipe


def test_a_saved_recipe_reads_back_the_same(load, tmp_path):
    recipe = load(
        "optimizer: {clip: null}\nlogging: {gc_every: null}\nfloat8: {}", "data.sources.007=no"
    )
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml())
    assert Recipe.load(tmp_path / "saved.yaml") == recipe


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("train: {stepz: 3}", "recipe.yaml: train.stepz: unknown key. Did you mean 'steps'?"),
        ("optimizer: {learning_rate: 1}", "Did you mean 'lr'?"),
        ("lr: 1", "Did you mean 'optimizer.lr'?"),
        ("train: {steps: 2.5}", "train.steps"),
        ("train: {steps: true}", "train.steps"),
        ("train: {steps: 1, epochs: 1}", "one length"),
        ("optimizer: {lr: .nan}", "optimizer.lr"),
        ("quantize: {levels: 16}", "must be odd"),
        ("schedule: {name: cosine, decay_fraction: 0.5}", "applies to wsd"),
        ("gossip: {}\nparallel: {tensor: 2}", "gossip does not combine with parallel.tensor"),
        ("gossip: {}\nquantize: {}", "gossip does not combine with quantize"),
        ("gossip: {workers: 5}", "must divide train.batch_size"),
        ("lora: {}", "needs model.from"),
        ("seed: 1\nseed: 2", "line 6"),
        ("train:\n\tsteps: 1", "not tabs"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: " + "[" * 5000, "over the limit"),
        ("```", "Remove the ``` lines"),
        ("a: &a [*a]", "over the limit"),
        (
            "\n".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9 if n else 1}]" for n in range(12)),
            "over the limit",
        ),
        ("#" * 3_000_000, "limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_recipe_is_refused_with_the_key_and_the_reason(load, extra, message):
    """Seen in other trainers: 1e-4 is read as text, or a mistyped key is ignored."""
    with pytest.raises(RecipeError) as caught:
        load(extra)
    assert message in str(caught.value)


@given(
    st.sampled_from(list(dotted_keys(Recipe))),
    st.text(max_size=12)
    | st.sampled_from(["0", "-1", "[]", "{}", "null", "1e999", "{a: 1}", "[1]", "true"]),
)
def test_any_override_is_taken_or_refused_cleanly(key, value):
    try:
        recipe = Recipe.from_dict(
            {"model": {"width": 64, "layers": 1}, "data": {"sources": {"NAME": "a"}}},
            [f"{key}={value}"],
        )
    except RecipeError:
        return
    assert Recipe.from_dict(recipe.to_dict()) == recipe


def test_sources_may_be_named_with_dots_years_and_dates(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "model: {width: 64, layers: 1}\n"
        "data: {sources: {c4.en: a, 2023: b, 2024-01-02: 2024-01-02}}"
    )
    weights = {"c4.en": 1, "2023": 2, "2024-01-02": 3}
    overrides = [f"data.sources.{name}.weight={weight}" for name, weight in weights.items()]
    sources = Recipe.load(tmp_path / "recipe.yaml", overrides).data.sources
    assert {name: source.weight for name, source in sources.items()} == weights
    assert sources["2024-01-02"].path == str(tmp_path / "2024-01-02")


def test_starting_from_a_model_drops_the_files_initialisation():
    values = {"model": {"width": 64, "init": {"name": "mitchell"}}}
    assert apply_overrides(values, ["model.from=base"]) == {"model": {"width": 64, "from": "base"}}
    assert "init" in apply_overrides(values, ["model.init.std=0.1", "model.from=base"])["model"]


def test_a_share_may_be_a_percentage(load):
    recipe = load().with_overrides(["data.validation_fraction=10%", "schedule.min_ratio=2.5%"])
    assert (recipe.data.validation_fraction, recipe.schedule.min_ratio) == (0.1, 0.025)


def test_a_chain_of_merges_is_not_taken_for_deep_nesting():
    text = "".join(f"a{n}: &a{n} {{x: 1}}\nb{n}: {{c: {{<<: *a{n}}}}}\n" for n in range(50))
    assert parse_yaml(text, "text")["b49"] == {"c": {"x": 1}}


@given(st.integers(1, 10**6))
def test_counts_take_suffixes(number):
    assert (
        parse_count(f"{number / 1000}M")
        == parse_count(f"{number}k")
        == parse_count(f"{number * 1000:,}")
        == number * 1000
    )


def test_hardware_keys_are_no_part_of_a_runs_identity(load):
    changed = load("parallel: {shard: 8}\ntrain: {micro_batch_size: 1, compile: true}")
    assert changed.identity() == load().identity() != load("seed: 1").identity()


@pytest.mark.parametrize("name", starter_recipes())
def test_every_template_is_a_recipe(cli, tmp_path, name):
    (tmp_path / "recipe.yaml").write_text(cli("init", name).out)
    assert Recipe.load(tmp_path / "recipe.yaml").data.sources


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs/recipe.md").read_text() == reference(), "run `make docs`"


def test_help_plan_and_a_recipe_error_do_without_torch(load, tmp_path):
    load()
    path = str(tmp_path / "recipe.yaml")
    script = (
        "import sys; from treadle.cli.main import main;"
        f"codes = [main(['--help']), main(['plan', {path!r}]),"
        f"main(['train', {path!r}, 'x=1', '--out', 'x'])];"
        "assert codes == [0, 0, 2], codes; assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def test_a_path_that_reads_as_a_number_is_relative_to_its_file(load, tmp_path):
    assert load("  cache_dir: 2024.1\n").data.cache_dir == str(tmp_path / "2024.1")


@pytest.mark.parametrize("key", ["checkpoint.interval", "logging.gc_every", "optimizer.clip"])
def test_a_saved_recipe_keeps_a_null_that_switches_a_default_off(tmp_path, key):
    values = {"model": {"width": 32, "layers": 1}, "data": {"sources": {"a": "/a"}}}
    recipe = Recipe.from_dict(values, {key: None})
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    assert Recipe.load(tmp_path / "recipe.yaml").to_dict() == recipe.to_dict()
