"""What happens around the steps: health, validation, logs and checkpoints."""
