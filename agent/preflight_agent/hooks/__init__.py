"""The scripts that Slurm's hooks run. Each is installed alone, and needs only Python."""
