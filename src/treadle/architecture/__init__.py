"""What a model is made of, without torch."""
