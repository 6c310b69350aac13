import json
import random
import re
import shutil

import pytest
import torch

import treadle
from support.models import write_tiny_model
from support.pairs import assert_same_gradients, first_gradients, post_recipe
from support.questions import write_jsonl
from support.runs import assert_identical, metrics, train_on_ranks
from support.tiny import WORDS
from treadle.inference.generation import Request
from treadle.model.generate import Sampling
from treadle.plugins.registry import own_plugins
from treadle.run_folder import RunFolder

# A fifth of the tokens end an answer, so that the answers of a random model differ in length.
STOPS = list(range(200, 257))
REWARDS = {"pattern": {"regex": "[a-m]"}, "digit": {"name": "pattern", "regex": "7", "weight": 0.5}}
LONGER = ["train.steps=3", "train.batch_size=3", "data.validation_fraction=0.1"]
LONGER += ["train.micro_batch_size=1", "checkpoint.every=1", "checkpoint.keep=3"]


@pytest.fixture(scope="module")
def root(root, tmp_path_factory):
    folder, draws = tmp_path_factory.mktemp("grpo"), random.Random(0)
    for name in ("model", "other"):
        settings = shutil.copytree(root / name, folder / name) / "generation_config.json"
        settings.write_text(json.dumps({"eos_token_id": STOPS}))
    for count in (5, 30):
        prompts = (" ".join(draws.choices(WORDS, k=draws.randint(1, 8))) for _ in range(count))
        rows = [{"prompt": f"{n} {text}:", "level": n} for n, text in enumerate(prompts)]
        write_jsonl(folder / f"prompts{count}.jsonl", rows)
    shutil.copy(root / "answers30.jsonl", folder)
    return folder


def grpo(root, *overrides, model="model", rows=30, **keys):
    objective = {"name": "grpo", "rewards": REWARDS, "group_size": 4, "max_tokens": 7} | keys
    overrides = [*LONGER, *overrides] if rows == 30 else overrides
    return post_recipe(root / model, root / f"prompts{rows}.jsonl", objective, overrides)


def rollouts(run, step, key=None):
    lines = list(map(json.loads, RunFolder(run).rollouts(step).read_bytes().splitlines()))
    return [line[key] for line in lines] if key else lines


def trl_loss(root, names, answers, folder, keys):
    """TRL is given the answers. It finds their rewards, advantages and loss itself."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    model = AutoModelForCausalLM.from_pretrained(root / names[0], dtype="float32")
    model.config._name_or_path = str(root / names[1])  # From where TRL loads its reference.
    model.generation_config.eos_token_id = STOPS
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        report_to=[],
        num_generations=4,
        per_device_train_batch_size=len(answers),
        max_completion_length=7,
        reward_weights=[1, 0.5],
        beta=keys.get("beta", 0.0),
        temperature=keys.get("temperature", 1.0),
        loss_type=keys.get("loss_type", "dapo"),
        scale_rewards="group" if keys.get("scale_rewards", True) else "none",
        mask_truncated_completions=keys.get("mask_truncated", False),
    )

    def finds(regex):
        return lambda **_: [float(bool(re.search(regex, each["answer"]))) for each in answers]

    rows = [{"prompt": each["prompt"]} for each in answers]
    trainer = GRPOTrainer(
        model,
        [finds("[a-m]"), finds("7")],
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(root / names[0]),
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer._generate_single_turn = lambda *_, **__: ([a["tokens"] for a in answers], None, None)
    model.train()
    return model, trainer.compute_loss(model, trainer._generate_and_score_completions(rows))


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (("model", "other"), {}),
        (("other", "model"), {"temperature": 1.3, "loss_type": "dr_grpo", "scale_rewards": False}),
        (("model", "other"), {"beta": 0.2, "temperature": 1.3, "loss_type": "grpo"}),
        (("other", "model"), {"beta": 0.04, "mask_truncated": True}),
    ],
)
def test_loss_and_gradients_are_trls_in_any_packing(root, tmp_path, names, keys):
    reference = {"reference": str(root / names[1])} if "beta" in keys else {}
    runs = {
        "train.micro_batch_size=1": tmp_path / "apart",
        "data.seq_len=1024": tmp_path / "packed",
    }
    for packing, run in runs.items():
        treadle.train(grpo(root, packing, model=names[0], rows=5, **keys, **reference), run)
    answers = rollouts(run, 1)
    assert len({len(each["tokens"]) for each in answers}) > 3
    assert {each["has_ended"] for each in answers} == {False, True}
    assert keys or 0 < metrics(run, "tied_groups")[0] < 1
    model, loss = trl_loss(root, names, answers, tmp_path / "trl", keys)
    loss.backward()
    for run in runs.values():
        assert metrics(run, "loss") == pytest.approx([loss.item()], rel=1e-5, abs=1e-7)
        expected = {name: weight.grad for name, weight in model.named_parameters()}
        assert_same_gradients(first_gradients(run), expected)


def distill(root, *overrides):
    objective = {"name": "distill", "teacher": str(root / "other")}
    objective |= {"own_answers": 0.5, "max_tokens": 7}
    return post_recipe(root / "model", root / "answers30.jsonl", objective, [*LONGER, *overrides])


def test_two_ranks_write_and_learn_what_one_does_and_resume_exactly(root, tmp_path):
    cases = {
        "shard": (grpo(root, beta=0.1), "parallel.shard=2"),
        "tensor": (grpo(root), "parallel.tensor=2"),
        "lora": (grpo(root, "lora.rank=2", beta=0.1), "parallel.shard=2"),
        "distill": (distill(root), "parallel.shard=1"),
    }
    spread = {name: recipe.with_overrides([layout]) for name, (recipe, layout) in cases.items()}
    jobs = [(recipe, tmp_path / name, None) for name, recipe in spread.items()]
    train_on_ranks(2, jobs + [(spread["shard"], tmp_path / "resumed", stop) for stop in (2, None)])
    assert_identical(tmp_path / "resumed", tmp_path / "shard")
    for name, (recipe, _) in cases.items():
        run, alone = tmp_path / name, tmp_path / f"{name}-alone"
        treadle.train(recipe, alone)
        for step in (1, 2, 3):
            assert rollouts(run, step, "tokens") == rollouts(alone, step, "tokens")
        for key in ("loss", "grad_norm", "tokens", "val_loss"):
            assert metrics(run, key) == pytest.approx(metrics(alone, key), rel=1e-4, abs=1e-6), key
        if name != "lora":  # Half of the adapters' first gradients are zero.
            assert_same_gradients(first_gradients(run), first_gradients(alone))
    assert 0 < sum(len(rollouts(tmp_path / "distill", step)) for step in (1, 2, 3)) < 9


PLUGIN = """
import random, treadle

@treadle.offer("fickle")
class Fickle(treadle.Reward):
    class Options(treadle.Options):
        is_broken: bool = False

    def score(self, attempt):
        return None if self.options.is_broken else random.random() + attempt.columns["level"]
"""


@pytest.fixture
def fickle(tmp_path):
    (tmp_path / "fickle.py").write_text(PLUGIN)
    with own_plugins():
        treadle.load_plugin(tmp_path / "fickle.py")
        yield


def back_to_step_one(run, copy):
    """As after a kill, with answers of later steps than the last checkpoint."""
    shutil.copytree(run, whole := run.with_name(copy))
    for name in ("checkpoints/step-2", "checkpoints/step-3", "model"):
        shutil.rmtree(run / name)
    (run / "result.json").unlink()
    return whole


def test_kept_answers_make_a_resumed_run_exact_even_with_a_random_reward(root, tmp_path, fickle):
    recipe, run = grpo(root, rewards="fickle"), tmp_path / "run"
    treadle.train(recipe, run)
    assert all(int(a["reward"]) == int(a["prompt"].split()[0]) for a in rollouts(run, 1))
    whole = back_to_step_one(run, "whole")
    treadle.train(recipe, run)
    assert_identical(run, whole)

    back_to_step_one(run, "again")
    RunFolder(run).rollouts(2).write_text('{"row": 0, "prom')
    treadle.train(recipe, run)
    assert rollouts(run, 2, "tokens") == rollouts(whole, 2, "tokens")
    assert rollouts(run, 3, "reward") != rollouts(whole, 3, "reward"), "they are another model's"


def test_a_reward_that_is_no_number_stops_the_run(root, tmp_path, fickle):
    with pytest.raises(treadle.TreadleError, match="'fickle' gave None"):
        treadle.train(grpo(root, rewards={"fickle": {"is_broken": True}}), tmp_path / "run")


def test_a_step_without_any_advantage_has_no_gradient(root, tmp_path, capsys):
    treadle.train(grpo(root, rows=5, rewards={"pattern": {"regex": "^", "weight": 0.1}}), tmp_path)
    assert metrics(tmp_path, "grad_norm") == [0]
    assert metrics(tmp_path, "tied_groups") == [1]
    assert capsys.readouterr().err.count("taught nothing since step 1: each prompt's") == 1


def test_text_is_not_taken_for_token_ids():
    with pytest.raises(treadle.InputError, match="prompt_ids"):
        Request("12", 4)


def test_the_answers_are_those_of_the_trained_model(root, tmp_path):
    experts = write_tiny_model(tmp_path / "moe", shape={"experts": {"count": 4, "active": 2}})
    cases = {"experts": (experts, []), "nf4": ("model", ["lora.rank=2", "lora.base=nf4"])}
    for name, (model, overrides) in cases.items():
        first = grpo(root, "optimizer.lr=0.02", *overrides, model=model, rows=5)
        treadle.train(first, run := tmp_path / name)
        loaded = treadle.load(run, "cpu", "fp32")
        treadle.train(first.with_overrides(["train.steps=2"]), run)
        lines = rollouts(run, 2)
        requests = [
            Request(list(line["prompt"].encode()), 7, f"2 {line['row']} {number % 4}")
            for number, line in enumerate(lines)
        ]
        for done in loaded.completions(requests, sampling=Sampling(1.0, seed=first.seed)):
            assert loaded.tokenizer.decode(done.tokens) == lines[done.number]["answer"]


def test_a_temperature_divides_capped_logits(root, tmp_path):
    capped = write_tiny_model(tmp_path / "capped", shape={"logit_cap": 1.0})
    run, recipe = tmp_path / "run", grpo(root, model=capped, rows=5, temperature=2.0)
    treadle.train(recipe, run)
    model, answers = treadle.load(capped, "cpu", "fp32").model.requires_grad_(), rollouts(run, 1)
    for each in answers:
        ids, count = torch.tensor([*each["prompt"].encode(), *each["tokens"]]), len(each["tokens"])
        logits = model.logits(model.hidden(ids[None, :-1]))[0, -count:] / 2
        loss = torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="sum")
        (each["advantage"] * loss / sum(len(a["tokens"]) for a in answers)).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_same_gradients(first_gradients(run), expected)


def test_finetune_raises_the_reward_and_reports_on_it(cli, root, tmp_path):
    overrides = ["objective.rewards.pattern.regex=^[a-z]", "objective.max_tokens=2"]
    overrides += ["optimizer.lr=1e-2", "train.steps=12", "logging.samples=1", "train.kernels=plain"]
    done = cli(
        "finetune",
        root / "model",
        root / "prompts30.jsonl",
        *overrides,
        "--out",
        tmp_path,
        "--json",
    )
    assert "taught nothing since step 1:" not in done.err
    assert done.json["initial_val_metrics"]["val_reward"] < 0.5
    assert done.json["val_metrics"]["val_reward"] == -done.json["val_loss"] == 1
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Rewards", "Tokens in an answer", "Answers"))
    [answer] = json.loads((tmp_path / "samples.json").read_text())["answers"]
    assert answer["after"][0].islower()
    assert answer["before"] != answer["after"]


@pytest.mark.parametrize(
    ("make", "override", "message"),
    [
        (grpo, "objective.rewards=final_answer", "needs each prompt's right answer"),
        (grpo, "objective.rewards=pattern", "needs a regex"),
        (grpo, "objective.rewards=brevity", "there is no reward 'brevity'"),
        (grpo, "objective.rewards.pattern.regex=a(", "no regular expression"),
        (grpo, "objective.rewards.pattern.keys=[a]", "keys has no effect on pattern"),
        (grpo, "objective.group_size=1", "group_size"),
        (grpo, "objective.max_tokens=96", "less room than objective.max_tokens"),
        (grpo, "objective.reference=a/b", "only with a beta"),
        (grpo, "gossip.workers=3", "gossip does not combine"),
        (grpo, "data.sources.rows.kind=text", "prompts, not text"),
        (distill, "data.sources.rows.kind=prompts", "prompts are for"),
        (distill, "data.sources.rows.loss_on=all", "needs prompts"),
        (distill, "objective.own_answers=0", "only together with own_answers"),
        (distill, "objective.cross_entropy=0.1", "needs the data's answers"),
    ],
)
def test_what_cannot_work_is_refused_before_training(root, tmp_path, make, override, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(make(root, override), tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()
