"""Names that have moved: import them from their own modules."""

from splitfire.kernels.shapes import MatrixShape
from splitfire.models.shard import list_weights

__all__ = ["MatrixShape", "list_weights"]
