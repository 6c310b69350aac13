"""Group relative policy optimization: learning from the better of several own answers.

Each batch of answers serves one update. The policy is then the one that wrote them, so the ratio
of their probabilities is 1, and there is nothing to clip.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean, mean, stdev

import numpy as np
import torch
from torch import Tensor

from treadle.console import warn
from treadle.data.rows import Row
from treadle.evals.rewards import Attempt, WeightedRewards
from treadle.model.decoder import Decoder
from treadle.training.feed import MicroBatch, StepBatch, StepRows
from treadle.training.objectives.base import Objective, forward
from treadle.training.objectives.means import Means
from treadle.training.objectives.output import Output
from treadle.training.sampling import Answer, Groups

_SMALLEST_DEVIATION = 1e-4
_IDLE_STEPS = 5


class GRPO(Objective):
    """Each row that it reads is a prompt, and becomes `group_size` rows with an answer each."""

    _idle_steps: frozenset[int] = frozenset()
    """Steps in a row with no advantage. It is a set, since a step may be planned twice."""

    def plan_step(self, read: StepRows) -> StepBatch:
        rows = self.by_place(read)
        prompts = {place: row.tokens.tolist() for place, row in rows.items()}
        groups = self.sampler.of_step(
            read.step, prompts, self.settings.rows_per_example, lambda n, g: self._rank(rows[n], g)
        )
        self._of_answers = _summary(groups)
        trained = [
            self._row(prompts[place], answer)
            for place in rows
            for answer in self._counted(groups[place])
            if answer.notes["advantage"] or self.settings.beta  # The others have no gradient.
        ]
        work = super().plan_step(read.with_rows([trained]))
        answers = [answer for group in groups.values() for answer in group]
        self._warn_if_idle(read.step, answers)
        scale = self.context.readers.count / self._normaliser(answers)
        return replace(work, passes=work.passes or [read.packing.idle_pass()], scales=(scale,))

    def prepare(self, model: Decoder, batch: MicroBatch) -> MicroBatch:
        if not self.settings.beta:
            return batch
        with self.reference(model) as reference:
            found = forward(reference, batch, lambda output: output.log_probs(self._temperature))
        return replace(batch, given={**batch.given, "reference": found})

    def loss(self, output: Output) -> Tensor:
        shares, advantages = output.array("share"), output.array("advantage")
        if not (beta := self.settings.beta):
            # The same gradient as below, in one pass over the logits.
            weighted = output.cross_entropy(shares * advantages, self._temperature)
            return weighted - weighted.detach() - output.sum(shares * advantages)
        log_probs = output.log_probs(self._temperature)
        ratios = (log_probs - log_probs.detach()).exp()
        gaps = output.batch.given["reference"] - log_probs
        divergences = gaps.expm1() - gaps
        output.record("kl", divergences)
        return output.sum(shares * ratios * (beta * divergences - advantages))

    def metrics(self, step: int) -> dict[str, float]:
        return self._of_answers | super().metrics(step)

    def held_out_sum(self, rows: Sequence[Row], means: Means) -> tuple[float, int]:
        """Minus the reward of the greedy answers."""
        answers = self.sampler.greedy([row.tokens.tolist() for row in rows])
        with self.context.world.busy():
            scored = list(map(self._scored, rows, answers))
        for answer in scored:
            for name, value in _measures(answer).items():
                means.add(name, torch.tensor(value))
        return -sum(answer.notes["reward"] for answer in scored), len(scored)

    @property
    def validates_cross_entropy(self) -> bool:
        return False

    @property
    def _temperature(self) -> float:
        return self.settings.temperature or 1.0

    @cached_property
    def _rewards(self) -> WeightedRewards:
        return WeightedRewards(self.settings.rewards)

    def _scored(self, row: Row, answer: Answer) -> Answer:
        assert row.task is not None
        references, columns = row.task.references, row.task.columns
        attempt = Attempt(answer.text, answer.has_ended, answer.prompt, references, columns)
        scores = self._rewards.scores(attempt)
        notes = {"references": references, "rewards": scores, "reward": self._rewards.total(scores)}
        return replace(answer, notes=notes)

    def _rank(self, row: Row, group: list[Answer]) -> list[Answer]:
        group = [self._scored(row, answer) for answer in group]
        rewards = [answer.notes["reward"] for answer in group]
        centre = mean(rewards)  # Exact, so that equal rewards give no advantage at all.
        unit = stdev(rewards) + _SMALLEST_DEVIATION if self.settings.scale_rewards else 1
        return [
            replace(answer, notes={**answer.notes, "advantage": (reward - centre) / unit})
            for answer, reward in zip(group, rewards, strict=True)
        ]

    def _counted(self, answers: list[Answer]) -> list[Answer]:
        return [each for each in answers if each.has_ended or not self.settings.mask_truncated]

    def _warn_if_idle(self, step: int, answers: list[Answer]) -> None:
        patience = min(_IDLE_STEPS, self.context.recipe.train.steps or _IDLE_STEPS)
        if len(self._idle_steps) == patience:  # It has been said.
            return
        is_idle = not any(answer.notes["advantage"] for answer in self._counted(answers))
        self._idle_steps = self._idle_steps | {step} if is_idle else frozenset()
        if len(self._idle_steps) == patience:
            cause = "each prompt's answers all got the same reward"
            if any(answer.notes["advantage"] for answer in answers):
                cause = "objective.mask_truncated left out the answers whose rewards stood out"
            warn(
                f"the rewards have taught nothing since step {min(self._idle_steps)}: {cause}. "
                "Read the run's rollouts/, and check objective.rewards and objective.max_tokens."
            )

    def _row(self, prompt: list[int], answer: Answer) -> Row:
        row = answer.after(prompt)
        share = 1 / len(answer.tokens) if self.settings.loss_type == "grpo" else 1
        values = {"advantage": answer.notes["advantage"], "share": share}
        arrays = {key: np.full(len(row.tokens), value, np.float32) for key, value in values.items()}
        return replace(row, arrays=arrays)

    def _normaliser(self, answers: list[Answer]) -> int:
        if self.settings.loss_type == "dapo":
            return max(1, sum(len(answer.tokens) for answer in self._counted(answers)))
        is_per_token = self.settings.loss_type == "dr_grpo"
        return len(answers) * ((self.settings.max_tokens or 1) if is_per_token else 1)


def _measures(answer: Answer) -> dict[str, float]:
    parts = answer.notes["rewards"]
    return {
        "reward": answer.notes["reward"],
        **{f"reward/{label}": score for label, score in parts.items() if len(parts) > 1},
        "answer_tokens": len(answer.tokens),
        "truncated": float(not answer.has_ended),
    }


def _summary(groups: Groups) -> dict[str, float]:
    measures = [_measures(answer) for group in groups.values() for answer in group]
    spreads = [stdev(answer.notes["reward"] for answer in group) for group in groups.values()]
    return {name: fmean(each[name] for each in measures) for name in measures[0]} | {
        "reward_std": fmean(spreads),
        "tied_groups": fmean(spread == 0 for spread in spreads),
    }
