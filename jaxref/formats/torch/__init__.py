"""PyTorch functions and modules, read through ``torch.export``.

Only ``exporting``, ``call_sites`` and ``user_state`` import PyTorch, when a function is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxref.errors import JaxrefError, add_error_context
from jaxref.graph.structure import Graph
from jaxref.ops.core.settings import use_default_tracing


@use_default_tracing()
def trace_torch(
    function: Callable[..., Any],
    examples: Sequence[Any],
    *,
    input_names: Sequence[str] | None = None,
    name: str | None = None,
) -> tuple[Graph, str | None]:
    """Return the graph of a PyTorch function or module, for the flat tensors ``examples``.

    The outputs are the leaves of the result: ``output``, or ``output_0``, ``output_1`` and so on.
    ``input_names`` defaults to the names of the function's parameters.
    The second result is the reason why the graph must not be differentiated, or None.
    """
    from jaxref.formats.torch.exporting import export_function, list_parameter_names
    from jaxref.formats.torch.lowering import lower_program

    name = name or getattr(function, "__name__", type(function).__name__)
    with add_error_context(name):
        if input_names is None:
            input_names = list_parameter_names(function, len(examples))
        if len(input_names) != len(examples):
            raise JaxrefError(f"{len(examples)} examples need as many input_names={input_names}")
        program = export_function(function, examples)
        return lower_program(program, input_names, name), program.gradient_error
