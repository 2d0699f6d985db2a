"""What a smoke run saw of the job."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Observed(NamedTuple):
    """Each value is as the script asked for it, before our changes. What was not seen is None, or left out.

    It is given before any probe runs, so a probe may take `Observed | None`. Without --smoke it is not applicable.
    `smoke/observed.py` makes it, of the events of `smoke/hook/observing.py`.
    """

    values: Mapping[str, Any]  # by field of `Training`: model, weights_dtype, precision, micro_batch, tuning...
    ranks: int | None = None  # only where the job itself chose their number, and we left it alone
    models: tuple[str, ...] = ()  # the name of each model that it loaded, in order
    parameters: int | None = None  # of the model that is trained. None for a miniature
    trainable_parameters: int | None = None  # None for a miniature
    trainable_share: float | None = None  # of the parameters of what was run, which may be a miniature
    longest_row: int | None = None  # tokens in the longest batch that reached the model, with its padding
    longest_is_known: bool = False  # that batch held the longest row of all the data
