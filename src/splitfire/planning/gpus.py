"""GPUs as `--gpus` names them."""

import re
from dataclasses import dataclass

from splitfire.config import GIB
from splitfire.sizes import parse_size

MAX_GPUS = 64

# What CUDA reports as the total, rounded down. It is less than the figure on the box, and varies with the driver.
USABLE_GIB = {
    "A100": 79.1,
    "A100-40GB": 39.4,
    "A100-80GB": 79.1,
    "B200": 178.3,
    "H100": 79.1,
    "H100-NVL": 93.0,
    "H200": 139.7,
    "L4": 22.0,
    "L40S": 44.3,
    "RTX4090": 23.5,
    "RTX5090": 31.3,
}


@dataclass(frozen=True)
class Gpus:
    count: int
    name: str
    memory_bytes: int  # of each


def parse_gpus(text: str) -> Gpus:
    match = re.fullmatch(r"(?:(\d{1,9}) ?[x\N{MULTIPLICATION SIGN}] ?)?(.*)", text.strip(), re.IGNORECASE | re.DOTALL)
    assert match
    count, kind = int(match[1] or 1), match[2]
    if not 1 <= count <= MAX_GPUS:
        raise ValueError(f"the number of GPUs must be from 1 to {MAX_GPUS}, not {count}")
    for name, size_gib in USABLE_GIB.items():
        if _plain(name) == _plain(kind):
            return Gpus(count, name, int(size_gib * GIB))
    try:
        # Without a unit, `--gpus 8` would be one GPU of 8 bytes.
        if not kind[-1:].isdigit() and (size_bytes := parse_size(kind)):
            return Gpus(count, kind, size_bytes)
    except ValueError:
        pass
    raise ValueError(
        f"{text!r} is not like 8xH100. Name one of {', '.join(USABLE_GIB)}, or give each GPU's memory, as in 4x48GiB"
    )


def _plain(name: str) -> str:
    return re.sub(r"[ _-]", "", name.upper())
