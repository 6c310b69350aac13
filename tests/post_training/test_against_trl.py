"""A run's first loss and gradients against TRL's, on two different models and unequal lengths."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.pairs import assert_same_gradients, first_gradients, post_recipe, text_pairs
from support.runs import metrics
from treadle.model.divergence import Divergence, Predictor
from treadle.model.operations import Operations

# One sequence at a time, which a pair outgrows; and all five rows packed into one.
PACKINGS = (["train.micro_batch_size=1"], ["data.seq_len=1024"])
both_ways = pytest.mark.parametrize("names", [("model", "other"), ("other", "model")], ids="-".join)


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_run_matches(recipe, folder, model, loss):
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    for number, packing in enumerate(PACKINGS):
        treadle.train(recipe.with_overrides(packing), run := folder / str(number))
        assert metrics(run, "loss") == pytest.approx([loss.item()], rel=1e-5)
        assert_same_gradients(first_gradients(run), expected)
    return run


def dpo_trainer(root, names, folder, **settings):
    """With the batch that it makes of the five pairs."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(root / names[0])
    config = DPOConfig(folder, use_cpu=True, bf16=False, report_to=[], **settings)
    rows = Dataset.from_list(text_pairs(5))
    models = (load(root / name) for name in names)
    trainer = DPOTrainer(*models, config, train_dataset=rows, processing_class=tokenizer)
    return trainer, trainer.data_collator(list(trainer.train_dataset))


@both_ways
@pytest.mark.parametrize(("loss_type", "beta"), [("sigmoid", 0.1), ("sigmoid_norm", 2.0)])
def test_dpo(root, tmp_path, names, loss_type, beta):
    trainer, batch = dpo_trainer(root, names, tmp_path, loss_type=[loss_type], beta=beta)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    objective = {"name": "dpo", "reference": str(root / names[1])}
    objective["length_normalized"] = loss_type == "sigmoid_norm"
    recipe = post_recipe(root / names[0], root / "pairs5.jsonl", objective)
    run = assert_run_matches(recipe, tmp_path, trainer.model, loss)
    if loss_type == "sigmoid":  # TRL's rewards are never divided by the length.
        logged = {"accuracy": "accuracies", "margin": "margins", "chosen_reward": "chosen"}
        for ours, theirs in logged.items():
            expected = trainer._metrics["train"][f"rewards/{theirs}"]
            assert metrics(run, ours) == pytest.approx(expected, abs=1e-4)


@both_ways
@pytest.mark.filterwarnings("ignore:.*trl.experimental")
def test_simpo(root, tmp_path, names):
    from trl.experimental.cpo import CPOTrainer

    _, batch = dpo_trainer(root, names, tmp_path)
    model, ids = load(root / names[0]), batch["input_ids"]
    logits = model(ids, batch["attention_mask"]).logits
    labels = ids.masked_fill(batch["completion_mask"] == 0, -100)
    means = CPOTrainer.get_batch_logps(logits, labels, average_log_prob=True)
    settings = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 0.5, "label_smoothing": 0}
    trainer = SimpleNamespace(**settings, alpha=0, accelerator=SimpleNamespace(device="cpu"))
    loss = CPOTrainer.cpo_loss(trainer, *means.chunk(2))[0].mean()
    objective = {"name": "dpo", "reference_free": True, "length_normalized": True}
    objective |= {"beta": 2.5, "margin": 0.5}
    recipe = post_recipe(root / names[0], root / "pairs5.jsonl", objective)
    assert_run_matches(recipe, tmp_path, model, loss)


@both_ways
@pytest.mark.parametrize(
    ("beta", "temperature", "share"), [(0.0, 1.0, 0.0), (1.0, 2.0, 0.0), (0.3, 0.9, 0.1)]
)
def test_distill(root, tmp_path, monkeypatch, names, beta, temperature, share):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    monkeypatch.setattr("treadle.model.divergence.chunk_rows", lambda *_: 32)
    monkeypatch.setattr("treadle.model.divergence.divergence_rows", lambda *_: 12)
    batch = {key: both[:5] for key, both in dpo_trainer(root, names, tmp_path)[1].items()}
    student, teacher = (load(root / name) for name in names)
    ids, counts = batch["input_ids"], batch["completion_mask"][:, 1:]
    ours, theirs = (m.model(ids, batch["attention_mask"])[0][:, :-1] for m in (student, teacher))
    heads = student.lm_head.weight, teacher.lm_head.weight.detach()
    loss, *_ = _chunked_divergence_loss(
        ours, theirs.detach(), *heads, counts, beta, temperature=temperature
    )
    plain = F.cross_entropy(student.lm_head(ours)[counts == 1], ids[:, 1:][counts == 1])
    objective = {"name": "distill", "teacher": str(root / names[1]), "beta": beta}
    objective |= {"temperature": temperature, "cross_entropy": share}
    recipe = post_recipe(root / names[0], root / "answers5.jsonl", objective)
    run = assert_run_matches(recipe, tmp_path, student, (1 - share) * loss + share * plain)
    assert metrics(run, "divergence") == pytest.approx([loss.item()], rel=1e-5)


def test_the_divergence_of_capped_logits_from_a_teacher_with_more_rows():
    torch.manual_seed(0)
    states, head = torch.randn(9, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    teacher = Predictor(torch.randn(9, 6), torch.randn(24, 6), cap=3.0)
    divergence = Divergence(Operations(), beta=0.0, temperature=1.0, cross_entropy_share=0.0)
    total, _ = divergence(Predictor(states, head, cap=2.0), teacher, torch.randint(20, (9,)))
    ours = 2 * torch.tanh(states @ head.T / 2)
    theirs = 3 * torch.tanh(teacher.states @ teacher.head[:20].T / 3)
    expected = F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="sum")
    found, wanted = ([x, *torch.autograd.grad(-3 * x, (states, head))] for x in (total, expected))
    torch.testing.assert_close(found, wanted)
