"""Meta's consolidated checkpoints."""
