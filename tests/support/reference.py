"""Plain training on the Llama of `transformers`, to hold treadle against."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from treadle.data.order.stream import Stream
from treadle.model.init import RandomWeights
from treadle.planning.preflight import preflight


class Reference:
    """A recipe's initial weights, rows and rates, and nothing else of treadle's."""

    def __init__(self, recipe):
        self.prepared = preflight(recipe)
        self.recipe, corpus = self.prepared.recipe, self.prepared.corpus
        self.stream = Stream(corpus.sources, corpus.weights, recipe.seed)

    def model(self):
        shape = self.prepared.shape
        config = LlamaConfig(
            vocab_size=shape.vocab_size,
            hidden_size=shape.width,
            intermediate_size=shape.ffn,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            rms_norm_eps=shape.norm_eps,
            tie_word_embeddings=shape.tie_embeddings,
        )
        model = LlamaForCausalLM(config)
        weights = RandomWeights(shape, self.recipe.model.init, self.recipe.seed)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights.read(name))
        return model

    def adamw(self, parameters):
        parameters, settings = list(parameters), self.recipe.optimizer
        groups = [
            {
                "params": [p for p in parameters if p.dim() == 2],
                "weight_decay": settings.weight_decay,
            },
            {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps)

    def rows(self, step):
        size = self.recipe.train.batch_size
        return self.stream.rows(range((step - 1) * size, step * size))

    def backward(self, model, rows, forward=None):
        """Leave the clipped gradients of the mean loss, and return that loss."""
        model.zero_grad()
        tokens = torch.from_numpy(np.stack([row.tokens for row in rows]))
        targets = torch.from_numpy(np.stack([row.targets for row in rows])).flatten()
        logits = (forward or model)(tokens).logits.flatten(0, 1)
        loss = F.cross_entropy(logits, targets)
        z_loss = logits.logsumexp(dim=1)[targets >= 0].square().mean()
        (loss + self.recipe.train.z_loss * z_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), self.recipe.optimizer.clip)
        return loss.item()

    def update(self, optimizer, step):
        for group in optimizer.param_groups:
            group["lr"] = self.prepared.timeline.at(step).lr
        optimizer.step()
