"""Lion (Chen et al., 2023): each weight moves by the sign of a momentum.

treadle train recipe.yaml optimizer.name=lion --plugin lion.py --out runs/lion
"""

from pydantic import Field

import treadle


@treadle.offer("lion")
class Lion(treadle.Optimizer):
    class Options(treadle.Options):
        lr: float = 1e-4  # Its updates are several times as large as AdamW's.
        beta1: float = Field(0.9, ge=0, lt=1)
        beta2: float = Field(0.99, ge=0, lt=1)

    state_names = ("momentum",)

    def update(self, parameter):
        momentum = parameter.state["momentum"]
        direction = momentum.lerp(parameter.grad, 1 - self.options.beta1).sign()
        parameter.weight.mul_(1 - parameter.lr * parameter.weight_decay)
        parameter.weight.sub_(direction, alpha=parameter.lr)
        momentum.lerp_(parameter.grad, 1 - self.options.beta2)
