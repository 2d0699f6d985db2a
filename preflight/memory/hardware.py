"""Hardware that is named rather than probed: "8xH100", "2x24GiB", "512GiB"."""

import re

from preflight.core.text import GiB, MiB, TiB, listing
from preflight.facts.gpus import Gpu, Gpus

# What nvidia-smi gives as each card's total, in MiB.
CARDS = {
    "B200": 183359,
    "H200": 143771,
    "H100": 81559,
    "A100": 81920,
    "A100-40": 40960,
    "A6000": 49140,
    "L40S": 46068,
    "A40": 46068,
    "V100": 32768,
    "V100-16": 16384,
    "5090": 32607,
    "4090": 24564,
    "3090": 24576,
    "L4": 23034,
    "A10": 23028,
    "A10G": 23028,
    "T4": 15360,
}
MOST_GPUS = 1024
SAME_CARD = 4 * GiB  # a size this close to a card's own is its name for it, as in H100-80GB

UNITS = {"m": MiB, "g": GiB, "t": TiB}
SIZE = r"(?P<number>[0-9]{1,7}(?:\.[0-9]{1,7})?) *(?P<unit>[mgt])(?:i?b|i)?"
GPUS = r"(?:(?P<count>[0-9]{1,4}) *[X*\u00d7] *)?(?:NVIDIA[ -]*)?(?:RTX[ -]*)?(?P<card>.*)"


def parse_size(text: str) -> int:
    """Read a size. GB is taken as GiB, as the makers of memory mean it. Raises `ValueError` with what is wanted."""
    found = re.fullmatch(SIZE, text.strip().lower())
    if not found or not float(found["number"]):
        raise ValueError("a size such as 512GiB")
    return int(float(found["number"]) * UNITS[found["unit"]])


def parse_gpus(text: str) -> Gpus:
    """Read one node's GPUs, all of them idle. Raises `ValueError` with what is wanted."""
    wanted = f"a count and a size, such as 8x80GiB, or a count and one of {listing(CARDS, len(CARDS))}"
    found = re.fullmatch(GPUS, text.strip().upper())
    if not found:
        raise ValueError(wanted)
    number = int(found["count"] or 1)
    if not 1 <= number <= MOST_GPUS:
        raise ValueError(wanted)
    try:
        name, total = _parse_card(found["card"])
    except ValueError:
        raise ValueError(wanted) from None
    return Gpus(devices=tuple(Gpu(index=index, name=name, total=total, free=total) for index in range(number)))


def _parse_card(card: str) -> tuple[str, int]:
    """Read a card's name, which is empty for a bare size, and its memory."""
    name, _, amount = card.replace(" ", "-").partition("-")
    if card in CARDS:
        return name, CARDS[card] * MiB
    if name not in CARDS:
        return "", parse_size(card)
    if not amount[-1:].isalpha():  # as in A100-80
        amount += "G"
    total, usual = parse_size(amount), CARDS[name] * MiB
    if abs(total - usual) < SAME_CARD:
        return name, usual
    return name, total
