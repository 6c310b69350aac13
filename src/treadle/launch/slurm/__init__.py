"""Jobs on a Slurm cluster, through `sbatch` scripts that a user can read."""
