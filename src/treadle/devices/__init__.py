"""Finding a device, and the settings of PyTorch that a run changes."""
