"""Becoming the job: --fix, --watch and --intercept."""
