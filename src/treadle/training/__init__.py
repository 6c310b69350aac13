"""Assembles a run: loop, worker, hooks and checkpoints."""
