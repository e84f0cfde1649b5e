"""Type-level tests, which ``mypy`` checks and pytest does not run.

Each ``type: ignore`` marks an expected error. With ``warn_unused_ignores``, mypy fails if that
error disappears, as it would if ``Tensor`` or an operator's result became ``Any``.
"""

from typing import assert_type

import numpy as np
from jax import Array

from jaxref import ops
from jaxref.extend import Operand, Tensor
from jaxref.graph import Symbol


def check_accepted_operands(x: Array, w: np.ndarray, symbol: Symbol) -> None:
    assert_type(ops.matmul(x, w), Array)
    assert_type(ops.matmul(symbol, w, None, 3), Array)
    assert_type(ops.add(x, 1), Array)
    assert_type(ops.multiply(np.float32(2), symbol), Array)
    assert_type(ops.top_k(x, k=2), tuple[Array, Array])


def check_rejected_operands(x: Tensor) -> None:
    ops.relu("x")  # type: ignore[arg-type]
    ops.add(x, None)  # type: ignore[arg-type]
    ops.matmul(x, 2.0)  # type: ignore[arg-type]
    ops.layer_norm("x")  # type: ignore[arg-type]


def check_rejected_attributes(x: Tensor, operand: Operand, bias: Tensor | None) -> None:
    print(ops.matmul(x, x).shpe)  # type: ignore[attr-defined]
    print(ops.layer_norm(x).shpe)  # type: ignore[union-attr]
    print(operand.shape)  # type: ignore[union-attr]
    print(bias.shape)  # type: ignore[union-attr]
