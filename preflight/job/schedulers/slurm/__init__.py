"""Slurm [sbatch(1), srun(1) and src/sbatch/opt.c, 22.05]."""

from preflight.job.schedulers.slurm.edits import write_edit
from preflight.job.schedulers.slurm.variables import job_variables, read_task, sample_tasks, task_variables, without_job

__all__ = ["job_variables", "read_task", "sample_tasks", "task_variables", "without_job", "write_edit"]
