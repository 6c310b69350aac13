"""A changed block: the feed-forward layer of Primer (So et al., 2021), with a learned gain.

treadle train recipe.yaml model.block.name=squared_relu --plugin squared_relu.py --out runs/relu
"""

from pydantic import Field

import treadle


@treadle.offer("squared_relu")
class SquaredRelu(treadle.Block):
    class Options(treadle.Options):
        power: float = Field(2.0, ge=1)

    @classmethod
    def table(cls, shape, layer, usual):
        """It has no gate, and a vector more. treadle makes the layers to match."""
        if shape.experts or shape.norm_placement != "before":
            raise treadle.InputError(
                "squared_relu is for dense blocks with a norm before each layer. "
                "Leave out model.experts and model.norm_placement."
            )
        kept = [spec for spec in usual if spec.module != "mlp.gate_proj"]
        return [*kept, treadle.ParameterSpec("mlp_gain", (shape.width,), "norms", start="ones")]

    def forward(self, x, *context):
        x = x + self.self_attn(self.input_layernorm(x).to(self.dtype), *context)
        inner = self.mlp.up_proj(self.post_attention_layernorm(x).to(self.dtype))
        inner = inner.relu().pow(self.options.power)
        return x + self.mlp_gain.weight * self.mlp.down_proj(inner)
