"""The catalogue of named ways in which real implementations differ from the operators.

A variant is written with the public operators, so it has a value, an error rule and a gradient
like any other graph. Importing this package attaches each variant to its operators' records.
"""

from importlib import import_module

from jaxref.ops.catalogue.entry import Call, parse_variant
from jaxref.ops.core.record import CATALOGUE

# Of several variants that match equally well, diagnosis names the one that was registered first.
for _module in ("quantized", "floats", "hardware", "layouts", "roundings", "windows", "attention"):
    import_module(f"{__name__}.{_module}")

__all__ = ["CATALOGUE", "Call", "parse_variant"]
