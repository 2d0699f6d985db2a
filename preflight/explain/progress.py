"""Follows how far a job has got, from its progress bars and the lines that mark its phases."""

import re
from collections import deque
from dataclasses import dataclass, replace

from preflight.explain.catalog import Signature

_TRAINING_LABEL = re.compile(r"(?i)(epoch|train|step|iter)[^:|]{0,30}: *\d+%\|")


@dataclass(frozen=True, kw_only=True)
class Moment:
    """How far the job had got."""

    phase: str | None = None
    step: str | None = None  # as a progress bar shows it: "610/1000"
    steps: int = 0  # lines that showed progress so far

    @property
    def at_last_step(self) -> bool:
        return bool(re.fullmatch(r"(\d+)/\1", self.step or ""))


class LoggedProgress:
    """An evaluation draws a bar like the training's. The training's is the one that a loss was logged under."""

    def __init__(self) -> None:
        self.moment = Moment()
        self._recent: deque[str] = deque(maxlen=8)
        self._latest_bar: str | None = None
        self._bar_has_a_loss = False

    def advance(self, signature: Signature, text: str) -> None:
        """Move `moment` on by what this line shows."""
        if signature.mark == "start":
            self.moment = Moment(steps=self.moment.steps)
            self._latest_bar = None
            self._bar_has_a_loss = False
        elif signature.mark == "step":
            self._note_step(signature.step_in(text), text)
        elif signature.phase:
            connects_again = self.moment.phase and signature.phase == "startup"  # NCCL also connects later on
            if not connects_again:
                self.moment = replace(self.moment, phase=signature.phase)

    def _note_step(self, bar: str | None, text: str) -> None:
        self._latest_bar = bar or self._latest_bar
        if (bar or text) in self._recent:  # every rank draws its bar again as it dies
            return
        self._recent.append(bar or text)
        steps = self.moment.steps + 1
        if bar and self._is_another_bar(bar, text):
            self.moment = Moment(phase="evaluating", step=self.moment.step, steps=steps)
            return
        if not bar:
            self._bar_has_a_loss = bool(self._latest_bar)
        self.moment = Moment(phase="training", step=self._latest_bar, steps=steps)

    def _is_another_bar(self, bar: str, text: str) -> bool:
        if not self.moment.step or _TRAINING_LABEL.search(text):
            return False
        if bar.partition("/")[2] == self.moment.step.partition("/")[2]:
            return False
        return self._bar_has_a_loss or not self.moment.at_last_step
