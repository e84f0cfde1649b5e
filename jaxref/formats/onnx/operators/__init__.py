"""The ONNX operators that have a lowering, and those that are unsupported by design."""

from jaxref.formats.onnx.operators import (  # noqa: F401
    attention,
    elementwise,
    generators,
    indexing,
    losses,
    normalization,
    products,
    quantization,
    reductions,
    resizing,
    shapes,
    windows,
)
from jaxref.formats.onnx.table import TABLE

UNSUPPORTED = {
    reason: tuple(names.split())
    for reason, names in {
        "control flow": "If Loop Scan",
        "data-dependent shape": "Compress NonMaxSuppression NonZero Unique ImageDecoder",
        "strings": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
        "sequences": "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase"
        " SequenceInsert SequenceLength SequenceMap SplitToSequence",
        "optional values": "Optional OptionalGetElement OptionalHasElement",
        "random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform"
        " RandomUniformLike",
    }.items()
}
"""The operators that cannot be lowered to a fixed-shape graph, by reason."""

__all__ = ["TABLE", "UNSUPPORTED"]
