"""Slurm [sbatch(1), srun(1) and src/sbatch/opt.c, 22.05]."""

from preflight.job.schedulers.slurm.edits import write_edit
from preflight.job.schedulers.slurm.variables import read_task

__all__ = ["read_task", "write_edit"]
