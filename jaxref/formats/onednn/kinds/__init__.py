"""The table of oneDNN Graph's operator kinds. They follow the library, not its docs."""

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.onednn.attributes import format_suggestion
from jaxref.formats.onednn.kind import Kind
from jaxref.formats.onednn.kinds import (
    activations,
    arithmetic,
    convolution,
    movement,
    normalization,
    quantization,
    reduction,
    sampling,
)

_MODULES = (
    activations,
    arithmetic,
    convolution,
    movement,
    normalization,
    quantization,
    reduction,
    sampling,
)

KINDS: dict[str, Kind] = dict(sorted((k.name, k) for module in _MODULES for k in module.KINDS))

_UNSUPPORTED_KINDS = {
    "Wildcard": "a Wildcard is a placeholder for an external operator, and has no semantics",
    "DynamicReshape": "oneDNN has removed this kind; use StaticReshape",
    "DynamicTranspose": "oneDNN has removed this kind; use StaticTranspose",
}


def get_kind(name: str) -> Kind:
    """Return the kind called ``name``. Raise if it is unknown or unsupported."""
    if name in _UNSUPPORTED_KINDS:
        raise UnsupportedError(_UNSUPPORTED_KINDS[name])
    if name not in KINDS:
        raise JaxrefError(f"unknown kind {name!r}{format_suggestion(name, KINDS)}")
    return KINDS[name]
