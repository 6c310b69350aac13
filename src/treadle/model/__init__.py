"""The decoder, its weights and generation from it."""
