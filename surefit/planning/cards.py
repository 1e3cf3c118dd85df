"""The memory and speed of common GPUs, from their makers' data sheets."""

import re
from typing import NamedTuple

from surefit.base.errors import UsageError

# The shares of a data sheet's rates that good kernels are assumed to reach.
MATMUL_SHARE = 0.708  # matrix multiplications
ATTENTION_SHARE = 0.303
BANDWIDTH_SHARE = 0.806
LAUNCH_SECONDS = 10e-6  # the host's time to launch one operation


class Card(NamedTuple):
    name: str
    gib: float  # the memory that torch can use
    teraflops: float  # dense, in 16 bits with float32 sums
    float32_teraflops: float
    bandwidth: float  # GB/s of its memory
    link: float  # GB/s each way to another card: NVLink where that is usual, else PCIe
    bf16: bool = True

    @property
    def has_fast_links(self) -> bool:
        return self.link >= 100

    def peak(self, arithmetic: str, tf32: bool = False) -> float:
        """The peak FLOP/s in this compute dtype."""
        if arithmetic != "float32":
            teraflops = self.teraflops
        elif tf32:
            teraflops = self.teraflops / 2
        else:
            teraflops = self.float32_teraflops
        return 1e12 * teraflops


CARDS = (
    Card("t4", 14.5, 65, 8.1, 320, 16, bf16=False),
    Card("v100-16gb", 15.7, 125, 15.7, 900, 150, bf16=False),
    Card("v100-32gb", 31.7, 125, 15.7, 900, 150, bf16=False),
    Card("rtx3060", 11.7, 25.5, 12.7, 360, 32),
    Card("rtx4080", 15.6, 97.5, 48.7, 717, 32),
    Card("l4", 22, 121, 30.3, 300, 32),
    Card("a10", 22, 125, 31.2, 600, 32),
    Card("a10g", 22, 70, 35, 600, 32),
    Card("rtx3090", 23.6, 71, 35.6, 936, 32),
    Card("rtx4090", 23.6, 165, 82.6, 1008, 32),
    Card("rtx5090", 31.3, 209.5, 104.8, 1792, 64),
    Card("a100-40gb", 39.4, 312, 19.5, 1555, 300),
    Card("a40", 44.4, 150, 37.4, 696, 32),
    Card("l40s", 44.4, 362, 91.6, 864, 32),
    Card("rtxa6000", 47.4, 155, 38.7, 768, 32),
    Card("a100-80gb", 79.1, 312, 19.5, 2039, 300),
    Card("h100", 79.1, 989, 67, 3350, 450),
    Card("h100-pcie", 79.1, 756, 51, 2000, 64),
    Card("h200", 139.7, 989, 67, 4800, 450),
    Card("b200", 178, 2250, 75, 8000, 900),
    Card("mi300x", 191, 1307, 163, 5300, 448),
)


def _words(text: str) -> set[str]:
    """The words of a card's name, such as {"rtx", "4090"} and {"a100", "80gb"}."""
    spaced = text.lower().replace("rtx", " rtx ").replace(" gb", "gb")
    return set(re.findall(r"rtx|[a-z]*\d+[a-z]*|[a-z]+", spaced))


def recognise(name: str) -> Card | None:
    """Find a card by the name that a driver or a user gives it.

    A name with no size means the smaller card.
    """
    words = _words(name) | {"rtx"}
    if words & {"laptop", "mobile", "ti", "mig", "ada", "nvl"}:  # other cards under nearly the same names
        return None
    candidates = []
    for known in CARDS:
        without_size = {word for word in _words(known.name) if not word.endswith("gb")}
        if without_size <= words:
            candidates.append(known)
    card = max(candidates, key=lambda card: len(_words(card.name) & words), default=None)
    if card and "pcie" in words:
        pcie_link = 64 if card.teraflops > 500 else 32
        return card._replace(link=min(card.link, pcie_link))
    return card


def named(name: str) -> Card:
    card = recognise(name)
    if not card:
        fix = f"name one of {', '.join(card.name for card in CARDS)}; for another, give --gpu_memory GIB"
        raise UsageError(f"--gpu {name} is not a card that is known here", fix)
    return card
