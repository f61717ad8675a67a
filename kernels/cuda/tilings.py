"""The ways for a kernel to cut its work up. Those of one list give the same bits, and the first is the default."""

from dataclasses import dataclass

from splitfire.kernels.cuda.layout import TILE

ROOMY_BYTES = 200 << 10  # of shared memory, which sm_90 and sm_100 have
SCANT_BYTES = 99 << 10  # which sm_86, sm_89 and sm_120 have


@dataclass(frozen=True)
class MatmulTiling:
    """What one program of a matmul computes, and how."""

    height: int  # rows of the matrix
    tokens: int
    depth: int  # tiles of inputs in each turn of its loop
    stages: int  # of its pipeline of loads
    rounds_inputs: bool = False  # each program rounds fp32 rows itself, which for a few costs less than another launch
    unpacks_first: bool = False  # the matrix is widened to bf16 in scratch memory, and not by each tile of tokens

    @property
    def warps(self) -> int:
        return self.height // 16

    @property
    def can_split(self) -> bool:
        """Whether its registers hold a second sum, which a matrix with several splits needs."""
        return self.tokens <= 128

    def __str__(self) -> str:
        sizes = f"{self.height}x{self.tokens}x{self.depth * TILE}-s{self.stages}"
        return sizes + "-rounding" * self.rounds_inputs + "-unpacked" * self.unpacks_first


@dataclass(frozen=True)
class AttentionTiling:
    """What one program of attention computes, and how. A line is one head of one row."""

    lines: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.lines}-w{self.warps}-s{self.stages}"
