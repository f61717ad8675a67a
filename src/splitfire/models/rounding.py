"""`--quantization`: which integer format each matrix of a 16-bit checkpoint is rounded to."""

from dataclasses import dataclass
from enum import Enum, auto

from splitfire.kernels.integers import FINE_INT4, INT4, INT5, INT6, INT8, IntegerFormat
from splitfire.models.settings import Settings

METHODS = ("int8", "int4")
STORED_METHOD = "splitfire"  # the quant_method of a folder that `pack --quantization` wrote
STORED_VERSION = 1  # of that folder. It changes with a format's meaning, or with the choice of formats below
ROUNDING_VERSION = 1  # changes with any byte that the quantiser gives, since cached KV and weights depend on them


class Role(Enum):
    """What a matrix does, as far as that decides how it is rounded."""

    INPUT = auto()  # its inputs come from the norm before its sublayer
    QKV = auto()  # the same, for attention. Its few weights cause the most error, so in int4 it gets a fifth bit
    INNER = auto()  # any other matrix of a mixer
    DOWN = auto()  # it ends an MLP. Its errors come next, so in int4 it gets smaller groups
    VOCABULARY = auto()  # the embedding and the head. No later layer dilutes the head's errors, so int4 gives it 6 bits
    LOSSLESS = auto()  # it is small and sensitive, as a router is


@dataclass(frozen=True)
class Rounding:
    """How a whole model is rounded."""

    method: str  # one of METHODS
    is_stored: bool = False  # the checkpoint holds the result

    def format_for(self, role: Role) -> IntegerFormat | None:
        if role is Role.LOSSLESS:
            return None
        if self.method == "int8":
            return INT8
        return {Role.VOCABULARY: INT6, Role.QKV: INT5, Role.DOWN: FINE_INT4}.get(role, INT4)

    def stored_config(self) -> dict[str, object]:
        """Returns the quantization_config of a folder that holds the result."""
        return {"quant_method": STORED_METHOD, "version": STORED_VERSION, "format": self.method}


def read_stored_rounding(config: Settings) -> Rounding | None:
    """Reads what `Rounding.stored_config` wrote, if the config has it."""
    section = config.section("quantization_config")
    if section.values.get("quant_method") != STORED_METHOD:
        return None
    if (version := section.count("version")) != STORED_VERSION:
        raise section.error(f"this release reads version {STORED_VERSION}, not {version}: upgrade Splitfire")
    section.refuse_unknown("quant_method", "version", "format")
    if (method := section.values.get("format")) not in METHODS:
        raise section.error(f"format must be {' or '.join(METHODS)}, not {method!r}")
    return Rounding(method, is_stored=True)
