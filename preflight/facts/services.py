"""What the job fetches or sends over HTTP, besides its model."""

from typing import NamedTuple

from preflight.facts.model import HubAnswer


class HubTraffic(NamedTuple):
    """The job's other business with the Hub. It can be handed to other nodes just as `HubAnswer` can."""

    datasets: tuple[HubAnswer, ...] = ()  # those that are not cached
    upload: HubAnswer | None = None  # whether its token may push, under push_to_hub


class TrackerState(NamedTuple):
    name: str  # as `report_to` spells it
    implicit: bool = False  # on only because it is installed
    host: str = ""  # empty where it is not known
    keyless: bool = False
    error: str = ""  # why the host didn't answer
    unasked: str = ""  # why it was not contacted


class Trackers(NamedTuple):
    """The experiment trackers that will go online from this node."""

    online: tuple[TrackerState, ...] = ()
