"""The tensor types of GGUF that can be served."""

from dataclasses import dataclass, replace

from splitfire.kernels.integers import GGUF_FORMATS


@dataclass(frozen=True)
class GgufType:
    """A row of a tensor is a run of blocks. An integer type has the name of its entry in `GGUF_FORMATS`."""

    name: str
    number: int  # in a file's header
    block_inputs: int
    block_bytes: int

    @property
    def is_quantised(self) -> bool:
        return self.block_inputs > 1

    def size_bytes(self, values: int) -> int:
        return values // self.block_inputs * self.block_bytes


TYPES = {
    each.name: each
    for each in (
        GgufType("F32", 0, 1, 4),
        GgufType("F16", 1, 1, 2),
        GgufType("BF16", 30, 1, 2),
        GgufType("Q8_0", 8, 32, 34),
        GgufType("Q4_0", 2, 32, 18),
        GgufType("Q4_1", 3, 32, 20),
        GgufType("Q5_0", 6, 32, 22),
        GgufType("Q5_1", 7, 32, 24),
        GgufType("Q4_K", 12, 256, 144),
        GgufType("Q5_K", 13, 256, 176),
        GgufType("Q6_K", 14, 256, 210),
        GgufType("IQ4_NL", 20, 32, 18),
        GgufType("IQ4_XS", 23, 256, 136),
        GgufType("MXFP4", 39, 32, 17),
    )
}
# A type with blocks of 256, with each block's scale repeated for both of its halves. A tensor is served so if its
# columns must be reordered in runs of 128. No file has these types.
HALVED = {
    name: replace(each, name=f"{name}/2", block_inputs=128, block_bytes=each.block_bytes // 2)
    for name, each in TYPES.items()
    if each.block_inputs == 256
}
SERVED_TYPES = TYPES | {each.name: each for each in HALVED.values()}
SERVED_FORMATS = GGUF_FORMATS | {
    each.name: replace(GGUF_FORMATS[name], name=each.name, super_group_inputs=each.block_inputs)
    for name, each in HALVED.items()
}


def type_name(number: int) -> str:
    """Names any type that the gguf package knows, for an error."""
    from gguf import GGMLQuantizationType  # slow to import

    return next((each.name for each in GGMLQuantizationType if each == number), f"number {number}")
