"""The Triton loss against PyTorch's cross-entropy: on a GPU, or in Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from treadle.kernels.comparison import triton_loss_agrees
from treadle.kernels.cuda.operations import TritonLossOperations
from treadle.model.loss import FusedLoss, Targets

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
pytestmark = [] if IS_INTERPRETED else pytest.mark.gpu
OPS = TritonLossOperations(flex_attention=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("vocab_size", "z_loss", "cap"), [(50, 0, None), (8192, 0.1, None), (9001, 0.01, 5.0)]
)
def test_it_is_weighted_cross_entropy(dtype, tolerance, vocab_size, z_loss, cap):
    torch.manual_seed(0)
    hidden = torch.randn(1, 9, 16).to(DEVICE, dtype).requires_grad_()
    head = torch.randn(vocab_size, 16, device=DEVICE, requires_grad=True)
    ids, weights = torch.randint(vocab_size, (9,), device=DEVICE), torch.randn(9, device=DEVICE)
    ids[0] = vocab_size - 1
    targets = Targets(torch.arange(9, device=DEVICE), ids, (9,), (0.25,))
    loss = FusedLoss()
    loss.ops, loss.z_loss, loss.cap = OPS, z_loss, cap

    logits = (hidden[0] @ head.to(dtype).T).double()
    if cap:
        logits = cap * torch.tanh(logits / cap)
    losses = F.cross_entropy(logits, ids, reduction="none")
    penalised = losses + z_loss * logits.logsumexp(1).square()
    expected = torch.autograd.grad(0.25 * (weights * penalised).sum(), (hidden, head))

    total = loss(hidden, head, replace(targets, weights=weights))
    assert total.item() == pytest.approx((weights * losses).sum().item(), abs=1e-4)
    found = torch.autograd.grad(0.25 * total.sum(), (hidden, head))
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm()
    with torch.no_grad():
        torch.testing.assert_close(loss.log_probs(hidden, head, targets), -losses.float())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("cap", [None, 30.0])
def test_huge_logits_do_not_overflow_and_a_nan_is_not_hidden(cap):
    logits = torch.randn(2, 5000, device=DEVICE) * 1e4
    logits[1, 4500] = torch.nan
    for *_, sums in (OPS.exponentiate(logits.clone(), cap), OPS.sum_exponentials(logits, cap)):
        assert 1 <= sums[0] < 5000
        assert sums[1].isnan()


def test_the_check_at_the_start_takes_it_unless_it_is_wrong(monkeypatch, capsys):
    assert triton_loss_agrees(9001, 30.0, torch.float32, DEVICE)
    assert triton_loss_agrees(9001, None, torch.bfloat16, DEVICE)
    right = TritonLossOperations.sum_exponentials

    def without_the_last_hundred(self, logits, cap):
        return right(self, logits[:, :-100].contiguous(), cap)

    monkeypatch.setattr(TritonLossOperations, "sum_exponentials", without_the_last_hundred)
    assert not triton_loss_agrees(9001, None, torch.bfloat16, DEVICE)
    assert "without the Triton loss" in capsys.readouterr().err
