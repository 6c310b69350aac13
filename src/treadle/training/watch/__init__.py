"""Watching a run: progress, trackers, warnings, the profiler and the probe."""
