"""Reading Megatron's `torch_dist` checkpoints."""
