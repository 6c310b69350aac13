"""A small model's step as a CUDA graph, since launching its kernels takes longer than they do.

A graph repeats its kernels with the same shapes, addresses and Python numbers. So all that changes
between steps is copied into tensors that stay in place: the tokens, the rate, and a weight for
each position, which is 0 where there is no target.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle.console import note
from treadle.kernels.checks import agrees
from treadle.kernels.cuda.graphs import Work, capture
from treadle.model.decoder import Decoder
from treadle.model.loss import Targets
from treadle.model.steps import StepAction, StepSettings
from treadle.training.back_off import BackOff
from treadle.training.feed import StepBatch
from treadle.training.worker import Worker

_Inputs = list[dict[str, Tensor]]
"""For each pass."""

_TRIAL_LR = 1e-3  # The step's own may be 0.
_TOLERANCE = 0.02  # Attention's backward pass sums in no fixed order.


class GraphedSteps:
    """Stands in for `Worker.learn`, and falls back on it. A new shape is checked and captured."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self.is_given_up = worker, False
        self._key: object = None
        self._as_captured: list[object] = []
        self._graph: _Graph | None = None

    def learn(self, work: StepBatch, controls: StepSettings) -> tuple[Tensor, Tensor]:
        worker = self._worker
        is_changed = self._graph and _settings(worker.model) != self._as_captured
        if not self.is_given_up and (is_changed or _has_hooks(worker.model)):
            note("This run goes without a CUDA graph, since the model has been changed or hooked.")
            self._graph, self.is_given_up = None, True
        inputs = _fixed_inputs(work, worker.objective.context.recipe.data.document_masking)
        shapes = [(each["tokens"].shape, len(each)) for each in inputs]
        key = controls.weight_decay, controls.groups_decay, shapes
        if not self.is_given_up and (self._graph is None or key != self._key):
            self._graph = None  # Its memory goes to the next.
            self._graph, self._key = _checked_graph(worker, work, inputs, controls), key
            self.is_given_up, self._as_captured = self._graph is None, _settings(worker.model)
        if self._graph is None:
            return worker.learn(work, controls)
        worker.last_work = work
        return self._graph.replay(inputs, controls.lr, partial(worker.before_update, controls))


class _Graph:
    """One graph, or two where an action such as gossip comes between the passes and the update."""

    def __init__(self, worker: Worker, like: _Inputs, controls: StepSettings) -> None:
        model, device, workers = worker.model, worker.world.device, len(worker.readers.mine)
        self._inputs = inputs = [
            {name: torch.zeros_like(values, device=device) for name, values in each.items()}
            for each in like
        ]
        self._lr = lr = torch.zeros((), device=device)
        self._totals = totals = torch.zeros(2, device=device)
        self._losses = losses = torch.zeros(workers, device=device)  # A graph keeps only addresses.

        def passes() -> None:
            losses.zero_()
            for each in inputs:
                count = len(each["ids"])
                positions, counts = (
                    torch.arange(count, device=device),
                    (count // workers,) * workers,
                )
                targets = Targets(
                    positions, each["ids"], counts, (1.0,) * workers, each["weights"], True
                )
                sums = model(each["tokens"], each.get("documents"), targets)
                sums.sum().backward()
                losses.add_(sums.detach())

        def update() -> None:
            torch.stack(worker.update(controls, losses, lr), out=totals)

        def both() -> None:
            passes()
            update()

        idle = (StepAction.before_update, BackOff.before_update)  # They touch no tensor.
        is_whole = all(type(action).before_update in idle for action in worker.actions)
        self._phases = capture([both] if is_whole else [passes, update])

    def replay(self, inputs: _Inputs, lr: float, before_update: Work) -> tuple[Tensor, Tensor]:
        for held, given in zip(self._inputs, inputs, strict=True):
            for name, place in held.items():
                values = given[name].pin_memory() if place.is_cuda else given[name]
                place.copy_(values, non_blocking=True)
        self._lr.fill_(lr)
        for phase in self._phases[:-1]:
            phase()
        before_update()
        self._phases[-1]()
        loss, norm = self._totals.clone()
        return loss, norm


def _fixed_inputs(work: StepBatch, is_masked: bool) -> _Inputs:
    passes = []
    for batch in work.passes:
        tokens, targets = batch.tokens, batch.targets
        scales = torch.tensor(work.scales).repeat_interleave(torch.tensor(targets.counts))
        places = (targets.positions,)
        inputs = {
            "tokens": tokens,
            "ids": tokens.new_zeros(tokens.numel()).index_put_(places, targets.ids),
            "weights": torch.zeros(tokens.numel()).index_put_(places, scales),
        }
        if is_masked or batch.documents is not None:
            documents = batch.documents
            inputs["documents"] = torch.zeros_like(tokens) if documents is None else documents
        passes.append(inputs)
    return passes


def _checked_graph(
    worker: Worker, work: StepBatch, inputs: _Inputs, controls: StepSettings
) -> _Graph | None:
    """Take the step both ways, compare how far each tensor moves, and put all back as it was."""
    by_role = defaultdict(list)
    for part in worker.parts:
        for role, values in part.tensors().items() if part.parameter.requires_grad else ():
            by_role[role].append(values)
    saved = [(own, [values.clone() for values in own]) for own in by_role.values()]
    controls, made = replace(controls, lr=_TRIAL_LR), []

    def restore() -> None:
        worker.model.zero_grad()
        for own, before in saved:
            torch._foreach_copy_(own, before)

    def trial(step: Callable[[], tuple[Tensor, Tensor]]) -> list[Tensor]:
        restore()
        totals = step()
        moves = (torch._foreach_norm(torch._foreach_sub(own, before)) for own, before in saved)
        return [*totals, *map(torch.stack, moves)]

    def graphed() -> list[Tensor]:
        restore()
        made.append(_Graph(worker, inputs, controls))  # On zeros: ignored inputs will show.
        return trial(partial(made[0].replay, inputs, _TRIAL_LR, lambda: None))

    try:
        expected = trial(lambda: worker.update(controls, worker.accumulate(work)))
        try:
            return made[0] if agrees("a CUDA graph", graphed, expected, _TOLERANCE) else None
        except (RuntimeError, MemoryError):  # `agrees` lets only a lack of memory through.
            note("This run goes without a CUDA graph, since there is no memory for it.")
            return None
    finally:
        restore()


def _settings(model: Decoder) -> list[object]:
    """What a user's hook may change in the model, and a graph would not follow."""
    values = (value for holder in (*model.modules(), model.loss) for value in vars(holder).values())
    found: list[object] = [x if isinstance(x, int | float | str) else id(x) for x in values]
    return found + [(each.data_ptr(), each.requires_grad) for each in model.parameters()]


def _has_hooks(model: Decoder) -> bool:
    return any(
        each._forward_hooks
        or each._forward_pre_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        for each in model.modules()
    ) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
