"""What stands in for PyTorch's plain operations."""
