"""The weight formats that are multiplied as integers: those of `--quantization`, and GGUF's. It imports no arrays."""

from dataclasses import dataclass

ROTATION_INPUTS = 64  # the size of the Hadamard matrix of a rotated format


@dataclass(frozen=True)
class IntegerFormat:
    """Describes how codes stand for weights. Consecutive inputs of a row form groups, which share a scale.

        weight = (levels[code] - zero) * scale * multiplier + offset * offset_multiplier

    A rotated format stores `(W / columns) @ H`, where `columns` has a factor for each input, and H repeats an
    orthonormal Hadamard matrix along its diagonal. A matmul turns its inputs into `(x * columns) @ H` to match. That
    spreads the outliers of both, so that large groups lose little.
    """

    name: str
    bits: int  # of a code: 4, 5, 6 or 8
    group_inputs: int  # a row's last group may be shorter
    zero: int
    levels: tuple[int, ...] | None = None  # what each 4-bit code stands for, from 0 to 255; or the code itself
    has_offsets: bool = False
    super_group_inputs: int = 0  # if set, this many inputs share the scale, and each group has an int8 multiplier
    rotated: bool = False

    @property
    def scale_inputs(self) -> int:
        """The number of inputs that share an fp16 scale, and an fp16 offset."""
        return self.super_group_inputs or self.group_inputs

    def stored_inputs(self, inputs: int) -> int:
        """Returns the number of codes in a row. A rotated format pads the weights with zeros first."""
        return inputs + -inputs % ROTATION_INPUTS if self.rotated else inputs

    def row_bytes(self, inputs: int) -> int:
        """Returns the size of a row's codes, scales and offsets."""
        inputs = self.stored_inputs(inputs)
        multipliers = inputs // self.group_inputs if self.super_group_inputs else 0
        return inputs * self.bits // 8 + (1 + self.has_offsets) * (2 * -(-inputs // self.scale_inputs) + multipliers)


_IQ4_LEVELS = (1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241)
# Fitted by Lloyd's algorithm to normal values in groups of 64. They stay below 128, where AVX2 multiplies fastest.
_INT4_LEVELS = (0, 17, 28, 36, 44, 50, 56, 62, 68, 73, 79, 85, 92, 100, 109, 121)

INT8 = IntegerFormat("rotated_int8", 8, 128, 128, rotated=True)
INT6 = IntegerFormat("rotated_int6", 6, 128, 32, rotated=True)
INT5 = IntegerFormat("rotated_int5", 5, 128, 16, rotated=True)
INT4 = IntegerFormat("rotated_int4", 4, 64, 64, _INT4_LEVELS, rotated=True)
FINE_INT4 = IntegerFormat("rotated_int4_fine", 4, 32, 64, _INT4_LEVELS, rotated=True)

GGUF_FORMATS = {
    each.name: each
    for each in (
        IntegerFormat("Q8_0", 8, 32, 128),
        IntegerFormat("Q4_0", 4, 32, 8),
        IntegerFormat("Q4_1", 4, 32, 0, has_offsets=True),
        IntegerFormat("Q5_0", 5, 32, 16),
        IntegerFormat("Q5_1", 5, 32, 0, has_offsets=True),
        IntegerFormat("IQ4_NL", 4, 32, 128, _IQ4_LEVELS),
        IntegerFormat("IQ4_XS", 4, 32, 128, _IQ4_LEVELS, super_group_inputs=256),
        IntegerFormat("Q4_K", 4, 32, 0, has_offsets=True, super_group_inputs=256),
        IntegerFormat("Q5_K", 5, 32, 0, has_offsets=True, super_group_inputs=256),
        IntegerFormat("Q6_K", 6, 16, 32, super_group_inputs=256),
    )
}
INTEGER_FORMATS = {each.name: each for each in (INT8, INT6, INT5, INT4, FINE_INT4)} | GGUF_FORMATS
