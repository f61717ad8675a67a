"""A weight of the decoder, as slices of a checkpoint's tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from splitfire.models.quantisation import Scheme
from splitfire.models.spec import Quantisation

FLOAT_BITS = {"BF16": 16, "F16": 16, "F32": 32}
EXPERT = "*"  # in a tensor's name, stands for the expert's number
_MAX_GROUP_ROWS = 128


@dataclass(frozen=True)
class MatrixShape:
    """A stack of `count` matrices: one for each expert or head, or just one."""

    outputs: int
    inputs: int
    count: int = 1
    gated: bool = False  # each matrix is a gate's rows, then as many more; its result is silu(gate) * the rest
    quantisation: Quantisation | None = None

    @property
    def rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)


@dataclass(frozen=True)
class Slice:
    """`columns` are of the tensor's last axis, and `rows` of all the others together."""

    tensor: str  # its name and shape are those that it would have if it were not quantised
    shape: tuple[int, ...]
    rows: range
    columns: range
    scheme: Scheme | None = None


@dataclass(frozen=True)
class Weight:
    """A vector, or a stack with a matrix for each of `members`. Slices are joined end to end."""

    name: str
    layer: int | None
    slices: tuple[Slice, ...]  # of member 0
    stored_dtype: str  # of the slices that are not quantised
    scale_dtype: str = "F32"
    vector: bool = False
    gated: bool = False
    transposed: bool = False  # the slices' columns are the matrix's rows
    members: range = range(1)  # experts or heads
    member_rows: int = 0  # from one member to the next, where they share a tensor
    factor: float = 1.0  # multiplies a vector

    def slices_of(self, member: int) -> Iterator[Slice]:
        offset = member * self.member_rows
        for each in self.slices:
            rows = range(each.rows.start + offset, each.rows.stop + offset)
            yield Slice(each.tensor.replace(EXPERT, str(member)), each.shape, rows, each.columns, each.scheme)

    @property
    def width(self) -> int:
        """Of a vector."""
        return sum(len(each.columns) for each in self.slices)

    @cached_property
    def matrix(self) -> MatrixShape | None:
        if self.vector:
            return None
        sides = [(each.columns, each.rows) if self.transposed else (each.rows, each.columns) for each in self.slices]
        outputs, inputs = sum(len(rows) for rows, _ in sides) // (2 if self.gated else 1), len(sides[0][1])
        return MatrixShape(outputs, inputs, len(self.members), self.gated, self._quantisation(inputs))

    @property
    def dtype(self) -> str:
        """Of the values that a back end is given, unless the matrix stays quantised."""
        return "F32" if self.vector or any(each.scheme for each in self.slices) else self.stored_dtype

    @property
    def stored_bytes(self) -> int:
        """Of its slices, in an ordinary checkpoint."""
        bits = 0
        for each in self.slices:
            rows, columns = len(each.rows), len(each.columns)
            if each.scheme:
                bits += rows * columns * (4 if each.scheme.kind == "int4" else 8)
                bits += math.prod(each.scheme.scale_shape(rows, columns)) * FLOAT_BITS[self.scale_dtype]
            else:
                bits += rows * columns * FLOAT_BITS[self.stored_dtype]
        return len(self.members) * bits // 8

    def _quantisation(self, inputs: int) -> Quantisation | None:
        """Groups as large as the cuts allow: a block that is cut gives its scale to each part.

        None also if no kernel has such groups. The values are then multiplied out as they are loaded.
        """
        scheme = self.slices[0].scheme
        if scheme is None or any(each.scheme != scheme for each in self.slices):
            return None
        members = self.members if self.member_rows else range(1)
        down = _common_side(scheme.block_rows, [each.rows for member in members for each in self.slices_of(member)])
        across = _common_side(scheme.block_inputs, [each.columns for each in self.slices])
        group_rows, group_inputs = (across, down) if self.transposed else (down, across)
        if group_inputs % 32:
            return None
        joints = (len(each.columns if self.transposed else each.rows) for each in self.slices[:-1])
        group_rows = math.gcd(group_rows, _MAX_GROUP_ROWS, *joints)
        scale_bits = 16 if self.scale_dtype == "BF16" else 32
        return Quantisation(scheme.kind, group_inputs or inputs, 1 if group_rows % 16 else group_rows, scale_bits)

    def with_stored_dtypes(self, dtypes: set[str]) -> "Weight":
        """fp32 holds any mixture exactly."""
        return replace(self, stored_dtype=min(dtypes) if len(dtypes) == 1 else "F32")


def _common_side(block: int, spans: Sequence[range]) -> int:
    """The largest step from each span's start that never straddles two blocks. 0 if any will do."""
    crossing = [span for span in spans if span.start // block != (span.stop - 1) // block]
    return math.gcd(block, *(span.start for span in crossing)) if crossing else 0
