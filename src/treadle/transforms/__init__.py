"""Changes to how a model holds or multiplies its weights: LoRA, float8 and QAT."""
