"""Encoded matrices on the device, and what the kernels need to know of them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from splitfire.kernels.cuda import layout as gpu_layout
from splitfire.kernels.cuda.encoding import Format, integer_format, sections
from splitfire.kernels.cuda.layout import BUSY_PROGRAMS, MAX_SPLITS, STRETCH_TILES, TILE, ceil_div, padded, stretches
from splitfire.kernels.shapes import MatrixShape

_FORMATS = {"packed": Format.PACKED, "int4": Format.INT4, "fp8": Format.FP8, "mxfp4": Format.MXFP4}
_PER_CHANNEL = 1 << 28  # inputs in a group
_WEIGHT_BITS = {Format.PACKED: 12, Format.FP8: 8, Format.BYTES: 8}


@dataclass(frozen=True)
class Stack:
    """One matrix, or one for each head or expert."""

    shape: MatrixShape
    format: Format
    parts: tuple[Tensor | None, ...]  # values, scales, bases, starts, escapes
    whole_rows: int  # of the matrix that this is a shard of

    @classmethod
    def within(cls, encoded: Tensor, shape: MatrixShape, encoding: str, whole_rows: int | None = None) -> "Stack":
        format = integer_format(shape.integers) if shape.integers else _FORMATS.get(encoding, Format.PLAIN)
        values = getattr(torch, encoding) if format is Format.PLAIN else torch.int32
        dtypes = (values, torch.int32, torch.float32 if shape.integers else torch.uint8)
        parts = zip(sections(shape, encoding), (*dtypes, torch.int32, torch.int32), strict=True)
        views = tuple(encoded[place].view(dtype) if len(encoded[place]) else None for place, dtype in parts)
        return cls(shape, format, views, whole_rows or shape.rows)

    @property
    def panels(self) -> int:
        return ceil_div(self.shape.rows, TILE)

    @property
    def tiles(self) -> int:
        return ceil_div(self.shape.inputs, TILE)

    @property
    def factors(self) -> Tensor | None:
        """The column factors, if it is rotated."""
        return self.parts[2] if self.shape.integers else None

    @property
    def stored_inputs(self) -> int:
        return self.shape.inputs if self.factors is None else padded(self.shape.inputs)

    @property
    def group_rows(self) -> int:
        return self.shape.quantisation.group_rows if self.shape.quantisation else 1

    @property
    def split_tiles(self) -> int:
        """Returns the inputs of one split-K part, in tiles: few enough for a single row to keep a GPU busy.

        The parts fix the order of the sums, so they follow only from the shape of the unsharded matrix.
        """
        splits = min(ceil_div(BUSY_PROGRAMS, ceil_div(self.whole_rows, TILE)), MAX_SPLITS)
        return ceil_div(stretches(self.shape), splits) * STRETCH_TILES

    @property
    def splits(self) -> int:
        return ceil_div(self.tiles, self.split_tiles)

    @property
    def bits(self) -> int:
        """The size of a weight, without its scale."""
        values = self.parts[0]
        return (
            8 * values.itemsize
            if values is not None and self.format is Format.PLAIN
            else _WEIGHT_BITS.get(self.format, 4)
        )

    @property
    def is_plain_bf16(self) -> bool:
        return self.parts[0] is not None and self.parts[0].dtype == torch.bfloat16

    @property
    def is_plain_fp16(self) -> bool:
        return self.parts[0] is not None and self.parts[0].dtype == torch.float16

    @property
    def is_direct(self) -> bool:
        """Whether the tensor cores take its weights as they are stored. All others are unpacked in registers."""
        return self.is_plain_bf16 or self.is_plain_fp16

    def from_row(self, row: int) -> "Stack":
        """Returns the stack as a matmul takes it that starts at this row. Only plain values start there too."""
        values, *rest = self.parts
        if values is None or self.format is not Format.PLAIN:
            return self
        return replace(self, parts=(values[row * padded(self.shape.inputs) :], *rest))

    def arguments(self) -> tuple[Any, ...]:
        sizes = (self.shape.outputs, int(self.shape.gated), self.panels, self.tiles, self.group_rows)
        return *self.parts, *sizes, *gpu_layout.scale_grid(self.shape)

    def constants(self) -> dict[str, int]:
        rule = self.shape.quantisation or self.shape.integers
        bits, inputs = gpu_layout.scale_bits(self.shape), rule.group_inputs if rule else 1
        per_channel = rule is not None and inputs >= self.stored_inputs
        return {
            "FORMAT": self.format.value,
            "SCALE_BITS": bits,
            "GROUP_INPUTS": _PER_CHANNEL if per_channel else inputs,
        }
