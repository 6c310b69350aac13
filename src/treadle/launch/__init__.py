"""Where a run executes: this process, several local ones, or Slurm."""
