"""One matrix in an integer format, as plain arrays that any back end can lay out in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitfire.errors import CheckpointError
from splitfire.kernels.cache import Bytes
from splitfire.kernels.integers import ROTATION_INPUTS, IntegerFormat

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class IntegerMatrix:
    """The codes and scales of one matrix. `IntegerFormat` says what they mean, and which of the arrays there are."""

    format: IntegerFormat
    codes: Bytes  # [rows, stored inputs], one to a byte
    scales: NDArray[np.float16]  # [rows, groups or super-groups]
    offsets: NDArray[np.float16] | None = None  # as the scales
    multipliers: NDArray[np.int8] | None = None  # [rows, groups]
    offset_multipliers: NDArray[np.int8] | None = None
    columns: Floats | None = None  # [inputs]

    def __post_init__(self) -> None:
        """Checks the arrays, since native code trusts them."""
        format, wanted = self.format, _row_fields(self.format, self.inputs)
        expected: dict[str, object] = {
            name: (np.dtype(dtype), (len(self.codes), count)) for name, (dtype, count) in wanted.items()
        }
        expected["codes"] = np.dtype(np.uint8), (len(self.codes), format.stored_inputs(self.inputs))
        if format.rotated:
            expected["columns"] = np.dtype(np.float32), (self.inputs,)
        found = {name: (each.dtype, each.shape) for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        if found != expected or (not format.rotated and self.inputs % max(format.scale_inputs, 32)):
            raise ValueError(f"{found} do not make a matrix in {format.name}")
        if format.bits < 8 and self.codes.max(initial=0) >> format.bits:
            raise ValueError(f"a code of {format.name} has more than {format.bits} bits")
        if not all(np.isfinite(each).all() for each in (self.scales, self.offsets, self.columns) if each is not None):
            raise CheckpointError(f"a scale of a matrix in {format.name} is a NaN or an infinity")

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] if self.columns is None else len(self.columns)

    def take(self, rows: NDArray[np.intp] | slice) -> "IntegerMatrix":
        """Returns a matrix of some of the rows."""
        return replace(self, **{name: values[rows] for name, values in self._by_row().items()})

    @staticmethod
    def join(parts: Sequence["IntegerMatrix"]) -> "IntegerMatrix":
        """Returns the rows of all of these, which have one format and the same column factors."""
        arrays = [part._by_row() for part in parts]
        joined: dict[str, Any] = {name: np.concatenate([each[name] for each in arrays]) for name in arrays[0]}
        return replace(parts[0], **joined)

    def group_scales(self) -> tuple[Floats, Floats | None]:
        """Returns each group's whole scale, and its whole offset if the format has any. Both are exact in fp32."""

        def whole(shared: NDArray[np.float16], multipliers: NDArray[np.int8] | None) -> Floats:
            wide = shared.astype(np.float32)
            if multipliers is None:
                return wide
            return np.repeat(wide, multipliers.shape[1] // shared.shape[1], 1) * multipliers.astype(np.float32)

        offsets = None if self.offsets is None else whole(self.offsets, self.offset_multipliers)
        return whole(self.scales, self.multipliers), offsets

    def dequantised(self) -> Floats:
        """Returns the weights that the matrix stands for, as [rows, inputs], with any rotation undone."""
        format, (scales, offsets) = self.format, self.group_scales()
        levels = np.array(format.levels or range(1 << format.bits), np.float32) - np.float32(format.zero)
        group_of_input = np.arange(self.codes.shape[1]) // format.group_inputs
        weights: Floats = levels[self.codes] * scales[:, group_of_input]
        if offsets is not None:
            weights += offsets[:, group_of_input]
        if self.columns is not None:
            restored = (weights.reshape(-1, ROTATION_INPUTS) @ hadamard()).reshape(weights.shape)
            weights = restored[:, : self.inputs] * self.columns
        return weights

    def to_rows(self) -> Bytes:
        """Returns [rows, format.row_bytes]: the packed codes, then the scales, the offsets, and their multipliers.

        Every 8 codes are one little-endian number of `bits` bytes, with the first code in its lowest bits.
        """
        bits, codes = self.format.bits, self.codes
        if bits < 8:
            eights, words = codes.reshape(-1, 8), np.zeros(codes.size // 8, "<u8")
            for place in range(8):
                words |= eights[:, place].astype("<u8") << np.uint64(bits * place)
            codes = words.view(np.uint8).reshape(-1, 8)[:, :bits].reshape(len(codes), -1)
        others = (np.ascontiguousarray(getattr(self, name)) for name in _row_fields(self.format, self.inputs))
        return np.concatenate([codes, *(each.view(np.uint8) for each in others)], 1)

    @staticmethod
    def from_rows(format: IntegerFormat, rows: Bytes, inputs: int, columns: Floats | None) -> "IntegerMatrix":
        """Undoes `to_rows`."""
        bits, at = format.bits, format.stored_inputs(inputs) * format.bits // 8
        codes = rows[:, :at]
        if bits < 8:
            words = np.zeros((codes.size // bits, 8), np.uint8)
            words[:, :bits] = codes.reshape(-1, bits)
            places = [(words.view("<u8") >> np.uint64(bits * place)).astype(np.uint8) for place in range(8)]
            codes = (np.concatenate(places, 1) & np.uint8((1 << bits) - 1)).reshape(len(rows), -1)
        others: dict[str, Any] = {}
        for name, (dtype, count) in _row_fields(format, inputs).items():
            end = at + count * np.dtype(dtype).itemsize
            others[name], at = np.ascontiguousarray(rows[:, at:end]).view(dtype), end
        return IntegerMatrix(format, codes, columns=columns, **others)

    def _by_row(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("codes", *_row_fields(self.format, self.inputs))}


@cache
def hadamard() -> Floats:
    """Returns Sylvester's Hadamard matrix, scaled to be its own inverse."""
    index = np.arange(ROTATION_INPUTS)
    signs = np.where(np.bitwise_count(index[:, None] & index) % 2, -1, 1)
    return np.asarray(signs / ROTATION_INPUTS**0.5, np.float32)


def _row_fields(format: IntegerFormat, inputs: int) -> dict[str, tuple[type[np.generic], int]]:
    """Returns the type and the width of each array that has a row for each of the matrix's, but for the codes."""
    inputs = format.stored_inputs(inputs)
    shared, own = (np.float16, -(-inputs // format.scale_inputs)), (np.int8, inputs // format.group_inputs)
    fields: dict[str, tuple[type[np.generic], int]] = {"scales": shared}
    if format.has_offsets:
        fields["offsets"] = shared
    if format.super_group_inputs:
        fields["multipliers"] = own
        if format.has_offsets:
            fields["offset_multipliers"] = own
    return fields
