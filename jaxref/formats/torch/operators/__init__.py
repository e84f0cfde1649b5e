"""The ATen operators that have a lowering. PyTorch's decompositions map others onto them."""

from jaxref.formats.torch.operators import (  # noqa: F401
    elementwise,
    embeddings,
    indexing,
    layers,
    pooling,
    reductions,
    resizing,
    shapes,
)
from jaxref.formats.torch.table import TABLE

EXTRA_DECOMPOSITIONS = (
    "_euclidean_dist",
    "dist",
    "grid_sampler_2d",
    "multi_margin_loss",
    "multilabel_margin_loss_forward",
    "nll_loss2d_forward",
)
"""The decompositions that are used beyond ``torch.export.default_decompositions``."""

__all__ = ["EXTRA_DECOMPOSITIONS", "TABLE"]
