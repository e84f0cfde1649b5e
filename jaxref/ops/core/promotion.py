"""Which operands of an operator share one element type."""

from dataclasses import dataclass

import numpy as np

from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.rounding import get_common_type


@dataclass(frozen=True)
class Promotion:
    """The operands of an operator that are converted to one type before it computes."""

    operands: tuple[str, ...] = ()
    to_first: bool = False
    """Whether that is the first operand's type, instead of the operands' common type."""
    arithmetic: bool = False
    """Whether kernels may keep a Python scalar in float32. The error rule then admits both."""

    def get_dtype(self, arguments: Arguments) -> np.dtype | None:
        """Return the type that the operands take, or None if there are none."""
        names = self.operands[:1] if self.to_first else self.operands
        return get_common_type(*(arguments[name] for name in names)) if names else None


ARITHMETIC = Promotion(("a", "b"), arithmetic=True)
BINARY = Promotion(("a", "b"))
