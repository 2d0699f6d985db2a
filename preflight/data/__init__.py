"""Reads a bounded part of a job's data files, as the job's loader would parse them."""
