"""A differentiable reference for neural-network operators, and a checker of kernel outputs.

Names are imported on first use, so that ``import jaxref`` loads no dependency.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_SUBPACKAGES = ("extend", "ops", "tensors", "viz")
_MODULE_BY_NAME = {
    "JaxrefError": "errors",
    "UnpredictableError": "errors",
    "UnsupportedError": "errors",
    "Quantization": "tensors",
    "TensorSpec": "tensors",
    "convert_layout": "tensors",
    "Model": "api.model",
    "load": "api.model",
    "trace": "api.model",
    "Profile": "passes.profile",
    "run_suite": "api.suites.runner",
    "vectors": "api.vectors",
    "example": "api.examples",
    "explore_operator": "api.reporting.widgets",
    "Report": "api.reporting.report",
    "assert_conforms": "api.checking",
    "check": "api.checking",
    "make_check_function": "api.check_function",
    "sweep_shapes": "api.sweep.search",
    "compare": "api.compare",
    "Storage": "api.files.storage",
}
# The widgets need the notebooks extra, which `import *` must not require.
__all__ = [*(name for name in _MODULE_BY_NAME if name != "explore_operator"), "ops"]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"jaxref.{name}")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"jaxref.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'jaxref' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULE_BY_NAME, *_SUBPACKAGES]
