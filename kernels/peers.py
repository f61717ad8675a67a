"""What a back end needs of the other ranks of its stage, in order to add their results up."""

from typing import Protocol

from splitfire.kernels.batch import DeviceArray


class Peers(Protocol):
    rank: int  # among them
    size: int

    def shared_memory(self, size_bytes: int) -> memoryview | None:
        """The same zeroed memory in each, or None in each if they cannot share any. All must call it together."""

    def all_gather(self, own: DeviceArray, everyone: DeviceArray) -> None:
        """Fills `everyone`, which is [size, *own.shape], in the order of the ranks. Both are contiguous."""
