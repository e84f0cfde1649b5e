"""JAX functions: the primitives of a jaxpr, as core operators."""

from jaxref.formats.jaxpr.equivalence import SymbolRecording
from jaxref.formats.jaxpr.operator_calls import calls_operators
from jaxref.formats.jaxpr.tracing import trace_jax_function

__all__ = ["SymbolRecording", "calls_operators", "trace_jax_function"]
