"""checkpoint-save: the known issues that spoil a save."""

from .._issues import reporter

known_issues = reporter("checkpoint-save")
