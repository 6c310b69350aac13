"""Training a mixture of experts: the balancing, the loads, and their independence of the layout."""

import pytest
import torch
import torch.nn.functional as F

import treadle
from support.families import their_model
from support.questions import sums, write_csv
from support.runs import assert_identical, assert_same_training, metrics, tensors, train_on_ranks
from support.tiny import tiny_recipe, write_corpus
from treadle.errors import InputError, RecipeError
from treadle.model.grouped import grouped_linear
from treadle.planning.plan import plan
from treadle.reports.run import write_run_report
from treadle.run_folder import RunFolder
from treadle.training.feed import Feed

EXPERTS = {"model.experts": {"count": 6, "active": 2}, "model.ffn": 16}
# Strong enough that a balancing which followed the micro-batch would show in the losses.
BALANCED = EXPERTS | {"train.balance_loss": 1.0, "train.router_z_loss": 0.01, "train.steps": 10}
LOADS = "0/weights/balance.loads"


def balanced(folder, changes=()):
    """Its rows have unequal lengths, padding and prompts."""
    if not (folder / "sums.csv").exists():
        write_corpus(folder / "corpus.jsonl", documents=60)
        write_csv(folder / "sums.csv", sums(40))
    mixed = {"data.sources.sums": {"path": str(folder / "sums.csv"), "weight": 1}}
    mixed |= {"data.sources.text.weight": 1, "data.seq_len": 64, "train.batch_size": 6}
    return tiny_recipe(folder, BALANCED | mixed | {"optimizer.name": "muon"} | dict(changes))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    treadle.train(balanced(folder), folder / "whole")
    return folder


def assert_same_course(run, other):
    for key in ("loss", "grad_norm", "expert_load/1/3"):
        assert metrics(run, key) == pytest.approx(metrics(other, key), abs=1e-4), key
    assert len(metrics(run, "loss")) == 10


@pytest.mark.parametrize("counts", [[3, 0, 5], [0, 0, 0], [0, 1, 0]])
def test_a_grouped_product_is_each_rows_own(counts):
    torch.manual_seed(0)
    x, weight = (torch.randn(size, requires_grad=True) for size in [(sum(counts), 5), (3, 7, 5)])
    owners = torch.repeat_interleave(torch.tensor(counts))
    results = (
        grouped_linear(x, weight, torch.tensor(counts)),
        (weight[owners] @ x[..., None])[..., 0],
    )
    found, expected = ([y, *torch.autograd.grad(y.sin().sum(), (x, weight))] for y in results)
    torch.testing.assert_close(found, expected)


def test_the_micro_batch_and_recomputation_change_nothing(root, tmp_path):
    changes = {"train.micro_batch_size": 1, "train.recompute_every": 1}
    treadle.train(balanced(root, changes), tmp_path)
    assert_same_course(tmp_path, root / "whole")


def test_a_resumed_run_is_exact(root, tmp_path):
    treadle.train(balanced(root), tmp_path, stop_at=4)
    treadle.train(balanced(root), tmp_path)
    assert_identical(tmp_path, root / "whole")


LORA = {"lora": {"rank": 2, "base": "nf4"}, "train.steps": 2}
# One of four ranks has no row to read.
SPARSE = {"model.experts": {"count": 8, "active": 2, "pattern": "ED"}, "model.mlp_bias": True}
SPARSE |= {"optimizer.name": "adamw", "train.batch_size": 3, "train.steps": 3}
LAYOUTS = {
    "shards": ({}, {"shard": 4}),  # They cut across the six experts.
    "experts and shards": ({}, {"expert": 2, "shard": 4}),
    "experts and context": ({}, {"expert": 2, "context": 2}),
    "idle ranks": (SPARSE | {"train.recompute_every": 1}, {"expert": 4}),
    "LoRA": (LORA, {"expert": 2, "shard": 4}),
}


@pytest.fixture(scope="module")
def spread(root):
    """All runs on four ranks, in one launch."""
    jobs = []
    for name, (job, layout) in LAYOUTS.items():
        job = job | ({"model": {"from": str(root / "whole")}} if job is LORA else {})
        if job:
            treadle.train(balanced(root, job), root / f"{name}, alone")
        changes = job | {"parallel": layout, "train.micro_batch_size": 1}
        jobs.append((balanced(root, changes), root / name))
    treadle.train(balanced(root), root / "moved", stop_at=2)
    moves = [{"shard": 2}, {"expert": 2, "shard": 4}, {"expert": 2, "cpu_offload": True}]
    for stop_at, layout in zip((4, 6, 8), moves, strict=True):
        jobs.append((balanced(root, {"parallel": layout}), root / "moved", stop_at))
    train_on_ranks(4, jobs)
    treadle.train(balanced(root), root / "moved")
    return root


@pytest.mark.parametrize("name", [*LAYOUTS, "moved"])
def test_a_layout_changes_nothing_and_resumes_any_other(spread, name):
    alone = spread / (f"{name}, alone" if name in ("idle ranks", "LoRA") else "whole")
    assert_same_training(spread / name, alone)
    assert metrics(spread / name, "expert_load/0/3") == metrics(alone, "expert_load/0/3")


@pytest.mark.parametrize(
    ("changes", "devices", "message"),
    [
        ({"parallel.expert": 2}, 2, "the model has no experts"),
        (EXPERTS | {"parallel.expert": 4}, 4, r"must divide model.experts.count \(6\)"),
        (EXPERTS | {"parallel.expert": 3}, 4, r"must divide the number of processes \(4\)"),
    ],
)
def test_experts_that_cannot_be_divided_are_refused(tmp_path, changes, devices, message):
    with pytest.raises(RecipeError, match=message):
        plan(tiny_recipe(tmp_path, changes), devices)


def test_the_gradient_is_that_of_the_usual_losses_with_the_last_steps_loads(tmp_path, monkeypatch):
    """transformers' Mixtral gives the routers' logits. The first moment shows the gradient."""
    passes, take = {}, Feed.take

    def noting(feed, step):
        passes[step] = take(feed, step)
        return passes[step]

    monkeypatch.setattr(Feed, "take", noting)
    plain = {"optimizer.beta1": 0.0, "optimizer.clip": 1e9, "checkpoint.keep_every": 1}
    treadle.train(tiny_recipe(tmp_path, BALANCED | plain), tmp_path / "run", stop_at=3)
    run, scores = tmp_path / "run", {}
    for step in (2, 3):
        model = their_model(
            treadle.export(run / f"checkpoints/step-{step - 1}", tmp_path / str(step)).path
        )
        (batch,) = passes[step].passes
        scores[step] = model(batch.tokens, output_router_logits=True)
    chosen = torch.stack(scores[2].router_logits).topk(2).indices
    loads = F.one_hot(chosen, 6).float().mean(dim=(1, 2)) * 6
    torch.testing.assert_close(tensors(run, 2)[LOADS], loads)

    logits = torch.stack(scores[3].router_logits)
    loss = F.cross_entropy(batch.targets.select(scores[3].logits), batch.targets.ids)
    assert metrics(run, "loss")[2] == pytest.approx(loss.item(), abs=1e-5)
    balance = (loads * logits.softmax(-1).mean(dim=1)).sum(-1).mean()
    (loss + balance + 0.01 * logits.logsumexp(-1).square().mean()).backward()
    moments = tensors(run, 3)
    for name in ("model.layers.1.mlp.gate.weight", "model.layers.0.self_attn.o_proj.weight"):
        torch.testing.assert_close(moments[f"0/exp_avg/{name}"], model.get_parameter(name).grad)


def test_balancing_evens_out_the_loads(tmp_path):
    for weight in (0.0, None):
        changes = {"train.balance_loss": weight, "train.steps": 200, "train.batch_size": 16}
        changes |= {"optimizer": {"lr": 0.01}, "schedule.warmup_steps": 20, "model.layers": 1}
        treadle.train(tiny_recipe(tmp_path, EXPERTS | changes), tmp_path / str(weight))
    off, on = (metrics(tmp_path / name, "expert_load_max")[-10:] for name in ("0.0", "None"))
    assert max(on) < min(off)


@pytest.mark.parametrize("base", ["fp32", "nf4"])
def test_lora_on_experts_resumes_and_merges(root, tmp_path, base):
    changes = {"model": {"from": str(root / "whole")}, "lora": {"rank": 2, "base": base}}
    recipe = balanced(root, changes | {"train.steps": 3})
    result = treadle.train(recipe, tmp_path / "whole")
    treadle.train(recipe, tmp_path / "resumed", stop_at=2)
    treadle.train(recipe, tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert tensors(tmp_path / "whole")["0/weights/model.layers.0.mlp.experts.up_proj.lora_b"].any()

    still = {"model": {"from": str(tmp_path / "whole")}, "train.steps": 1, "optimizer.lr": 1e-12}
    merged = treadle.train(balanced(root, still), tmp_path / "merged")
    assert merged.val_loss == pytest.approx(result.val_loss, abs=1e-5)
    with pytest.raises(InputError, match="adapters on experts"):
        treadle.export(tmp_path / "whole", tmp_path / "adapter", format="peft")


def test_each_experts_load_is_in_the_metrics_and_the_report(root, tmp_path):
    last = [line for line in RunFolder(root / "whole").read_metrics() if "loss" in line][-1]
    loads = [[last[f"expert_load/{layer}/{number}"] for number in range(6)] for layer in (0, 1)]
    assert [sum(own) for own in loads] == pytest.approx([6, 6], abs=0.01)
    assert last["expert_load_max"] == max(map(max, loads))
    write_run_report([root / "whole"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "load at step 10" in page
    assert "Load of the busiest expert" in page


def test_the_plan_has_qwen3_30b_a3bs_sizes_and_times_only_the_active_part(tmp_path):
    sizes = {"width": 2048, "layers": 48, "heads": 32, "kv_heads": 4, "head_dim": 128}
    sizes |= {"vocab_size": 151_936, "tie_embeddings": False, "qk_norm": True}
    sparse = sizes | {"ffn": 768, "experts": {"count": 128, "active": 8}}
    found, dense = (
        plan(tiny_recipe(tmp_path, {"model": model}), 64)
        for model in (sparse, sizes | {"ffn": 6144})
    )
    assert (round(found.parameters, -8), round(found.active_parameters, -8)) == (30.5e9, 3.4e9)
    assert found.hours == pytest.approx(dense.hours, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (EXPERTS | {"model.experts.active": 7}, "must not exceed count"),
        (EXPERTS | {"model.experts.active": 1}, "router learns nothing"),
        (EXPERTS | {"model.experts.pattern": "DDE"}, "no E among the first 2"),
        (EXPERTS | {"model.experts.dense_ffn": 8}, "no effect without a D"),
        ({"train.balance_loss": 0.1}, "the model has no experts"),
        ({"model.swiglu_limit": 3}, "no effect without activation"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, changes, message):
    with pytest.raises(RecipeError, match=message):
        treadle.train(tiny_recipe(tmp_path, changes), tmp_path / "run")


def test_a_base_models_experts_are_held_against_the_other_features(root, tmp_path):
    changes = {"model": {"from": str(root / "whole")}, "tokenizer": None, "quantize.levels": 3}
    with pytest.raises(RecipeError, match=r"model\.experts does not combine with quantize"):
        treadle.train(tiny_recipe(root, changes), tmp_path / "run")
