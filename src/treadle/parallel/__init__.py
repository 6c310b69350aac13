"""Spreading a model, or its workers, over processes."""
