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
    models: tuple[str, ...] = ()  # the name of each model that it built before it trained, in order
    config: Mapping[str, Any] | None = None  # of the model that is trained, at its real size
    parameters: int | None = None  # of that model
    trainable_parameters: int | None = None  # where they are not all
    longest_row: int | None = None  # tokens in a row of the longest batch that reached the model, with its padding
    longest_is_known: bool = False  # that batch held the longest row of all the data
    sure_length: int | None = None  # the same, of a whole batch that the real job surely trains on
