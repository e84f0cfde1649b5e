"""A key of all the state that a function can read, which tells whether to trace it again."""

import dis
import gc
import hashlib
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np

from jaxref.cache import make_key
from jaxref.tensors.arrays import as_array

# The global data of these packages is taken as constant. Only rebinding their callables counts.
_LIBRARIES = frozenset(
    "_functools _operator _pytest abc builtins collections contextlib copyreg dataclasses einops"
    " enum equinox flax functools itertools jax jaxlib jaxref math ml_dtypes numbers numpy"
    " operator torch transformers types typing warnings".split()
)
# Code that uses one of these names may read files or hidden state.
_IMPURE_NAMES = frozenset(
    "__import__ eval exec from_file fromfile genfromtxt globals input load loadtxt memmap open"
    " random".split()
)
_ATOMIC_TYPES = (str, bytes, int, float, complex, type(None), type(...), np.generic, np.dtype)
_STATELESS_TYPES = (CodeType, GetSetDescriptorType, MemberDescriptorType, np.ufunc)
_MAX_OBJECTS = 200_000


class _HiddenStateError(Exception):
    """An object has state that cannot be inspected."""


def compute_fingerprint(*roots: Any) -> Hashable | None:
    """Return a key of the contents of everything that ``roots`` reach, and of the global settings.

    It follows closures, defaults, the globals that code names, attributes and containers, and
    digests arrays. It returns None if some state cannot be inspected, such as a file or a clock.
    """
    tokens: list[Any] = [_get_settings()]
    # Holding each object keeps its id from being reused.
    visited: dict[int, tuple[int, Any]] = {}
    pending = [roots, _list_global_hooks()]
    while pending:
        value: Any = pending.pop()
        if isinstance(value, _ATOMIC_TYPES):
            tokens.append(make_key(value))
        elif id(value) in visited:
            tokens.append(("visited", visited[id(value)][0]))
        elif len(visited) == _MAX_OBJECTS:
            return None
        else:
            if type(value) is not tuple:
                visited[id(value)] = len(visited), value
            try:
                token, children = _inspect_object(value)
                pending += (children := list(children))
            except Exception:
                # Any object may raise anything from __reduce_ex__.
                return None
            tokens.append((type(value), token, len(children)))
    return tuple(tokens)


def digest_array(value: Any) -> Hashable:
    """Return a key of the type, shape and contents of a NumPy, JAX or PyTorch array."""
    array = np.asarray(as_array(value, "constant"))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype, array.shape, hashlib.sha256(data.data).digest()


def _get_settings() -> Hashable:
    settings = [jax.config.values]
    if (torch := sys.modules.get("torch")) is not None:
        settings += [torch.get_default_dtype(), torch.is_grad_enabled()]
        for device in ("cpu", "cuda", "mps", "xpu"):
            settings += [torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)]
    return make_key(settings)


def _list_global_hooks() -> tuple[Any, ...]:
    """Return the registries of the hooks that PyTorch runs around every module's ``forward``."""
    namespace = getattr(sys.modules.get("torch.nn.modules.module"), "__dict__", {})
    return tuple(dict(x) for name, x in namespace.items() if name.startswith("_global_forward"))


def _inspect_object(value: Any) -> tuple[Hashable, Iterable[Any]]:
    """Return a key of the object's own state, and the objects that it refers to."""
    torch = sys.modules.get("torch")
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return str(value.dtype), [jax.random.key_data(value)]
    if isinstance(value, np.ndarray | jax.Array):
        return (digest_array(value), getattr(value, "weak_type", False)), ()
    if torch is not None and isinstance(value, torch.Tensor):
        return (digest_array(value), value.device, value.requires_grad), [vars(value)]
    if type(value) in (tuple, list, set, frozenset):
        return None, value
    if type(value) in (dict, MappingProxyType):
        return None, [*value, *value.values()]
    if isinstance(value, _STATELESS_TYPES):
        return value, ()
    if isinstance(value, ModuleType):
        return value, () if _is_library(value.__name__) else _list_module_state(value)
    if isinstance(value, type):
        return _inspect_class(value)
    if isinstance(value, FunctionType):
        key, patches = _inspect_callables(_list_named_callables(value))
        return (value.__code__, key), [*_list_function_state(value), *patches]
    if isinstance(value, MethodType):
        return None, [value.__func__, value.__self__]
    if isinstance(value, BuiltinFunctionType):
        _reject_impure_names([value.__name__])
        return value, [value.__self__]
    if isinstance(value, property):
        return None, [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return None, [value.__func__]
    if _is_library(type(value).__module__) and _is_compiled_function(value):
        return None, [value.__wrapped__]
    # The state that pickle would save includes that of slots and of extension types.
    state = value.__reduce_ex__(4)
    if isinstance(state, str):
        # Pickle saves a global object by name. It may still hold values, as an lru_cache does.
        return state, gc.get_referents(value)
    parts = [list(x) if isinstance(x, Iterator) else x for x in state]
    return None, [type(value), getattr(value, "__dict__", None), *parts]


def _inspect_class(kind: type) -> tuple[Hashable, Iterable[Any]]:
    if not _is_library(kind.__module__):
        attributes = {
            name: x
            for name, x in vars(kind).items()
            if callable(x) or not name.startswith(("__", "_abc_"))
        }
        return kind, [attributes, kind.__bases__]
    methods = [x for base in kind.__mro__ for x in vars(base).values() if type(x) is FunctionType]
    callables = [*methods, *(x for method in methods for x in _list_named_callables(method))]
    return _inspect_callables([kind, *callables])


def _inspect_callables(callables: list[Any]) -> tuple[Hashable, list[Any]]:
    """Return the identities of a library's callables, and those that the user has put there."""
    patches = [
        x
        for x in filter(_is_user_function, callables)
        if x.__globals__.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    ]
    return tuple(x if isinstance(x, Hashable) else make_key(x) for x in callables), patches


def _list_named_callables(function: FunctionType) -> list[Any]:
    """Return the functions of libraries that ``function`` names, such as ``F.gelu``."""
    names, found = _list_names(function.__code__), []
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, ModuleType):
                is_followed = namespace is function.__globals__ and _is_user_function(function)
                found += [value] * (callable(value) and not is_followed)
            elif _is_library(value.__name__) and all(vars(value) is not x for x in namespaces):
                namespaces.append(vars(value))
    return found


def _is_library_function(function: FunctionType) -> bool:
    return _is_library(function.__globals__.get("__name__"))


def _is_user_function(value: Any) -> bool:
    return type(value) is FunctionType and not _is_library_function(value)


def _is_compiled_function(value: Any) -> bool:
    return isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__")


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES and module_name != "numpy.random"


def _list_module_state(module: ModuleType) -> list[Any]:
    is_python = (getattr(module, "__file__", None) or "").endswith(".py")
    if not is_python or module.__name__.partition(".")[0] in sys.stdlib_module_names:
        raise _HiddenStateError
    return [{name: x for name, x in vars(module).items() if not name.startswith("__")}]


def _list_function_state(function: FunctionType) -> Iterator[Any]:
    _reject_impure_names([function.__name__])
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    if _is_library_function(function):
        return
    yield function.__defaults__, function.__kwdefaults__, vars(function)
    names = _list_names(function.__code__)
    _reject_impure_names(names)
    yield {name: function.__globals__[name] for name in names if name in function.__globals__}
    # A relative import, or one that has not run yet, raises KeyError.
    yield [sys.modules[name] for name in _list_imports(function.__code__)]


def _reject_impure_names(names: Iterable[str]) -> None:
    if not _IMPURE_NAMES.isdisjoint(names):
        raise _HiddenStateError


def _list_code(code: CodeType) -> list[CodeType]:
    nested = (x for x in code.co_consts if isinstance(x, CodeType))
    return [code, *(inner for x in nested for inner in _list_code(x))]


@lru_cache(maxsize=4096)
def _list_names(code: CodeType) -> list[str]:
    return [name for each in _list_code(code) for name in each.co_names]


@lru_cache(maxsize=4096)
def _list_imports(code: CodeType) -> list[str]:
    """Return the top-level packages that the import statements of ``code`` name."""
    instructions = (x for each in _list_code(code) for x in dis.get_instructions(each))
    return [x.argval.partition(".")[0] for x in instructions if x.opname == "IMPORT_NAME"]
