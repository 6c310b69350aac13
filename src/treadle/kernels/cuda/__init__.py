"""What stands in for the plain operations on an NVIDIA GPU."""
