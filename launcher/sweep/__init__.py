"""A sweep's folder, its jobs, their ranking, and what they ask of Slurm."""
