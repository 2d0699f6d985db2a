"""Edits and fixes as a report would show them."""

from preflight.core.edits import Edit, Spelling, texts
from preflight.facts.training import Dialect
from preflight.job.edits import lines_for

TRAINER_FLAGS = Dialect(trainer=Spelling("flag"))  # that of a script which parses TrainingArguments


def spelt(training, field, value, job=None):
    return "\n".join(texts(lines_for([Edit(field, value)], job, training)))
