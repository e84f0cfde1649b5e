"""Recording where the user's code calls PyTorch, and which modules and tensors it closes over."""

import functools
import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

from jaxref.errors import UnsupportedError
from jaxref.formats.torch.program import CallSite
from jaxref.graph.structure import create_unique_name

ANNOTATION_KEY = "jaxref_call_site"

_LIBRARY_PACKAGES = ("torch", "jaxref", "contextlib", "functools")
_CUSTOM_FUNCTION_CODE = torch.autograd.Function.apply.__code__
_FALSE_BRANCHES = ("_detect_is_causal_mask", "gaussian_nll_loss")
"""PyTorch's functions that branch on values only to raise an error or to select a faster kernel."""


@torch.library.custom_op("jaxref::straight_through", mutates_args=())
def _straight_through(x: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
    """Stand for ``ops.straight_through`` in an exported program."""
    return x.clone()


_straight_through.register_fake(lambda x, _surrogate: torch.empty_like(x))


def _mutates_float_tensor(name: str, args: Sequence[Any]) -> bool:
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.startswith("_"))
    if not is_in_place or name in ("detach_", "requires_grad_") or not args:
        return False
    return isinstance(args[0], torch.Tensor) and args[0].is_floating_point()


def find_user_location(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return ``FILE:LINE`` of the first of ``frames`` in the user's code, or an empty string."""
    for frame, line_number in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package and package not in _LIBRARY_PACKAGES:
            return f"{Path(frame.f_code.co_filename).name}:{line_number}"
    return ""


class CallSiteRecorder(TorchFunctionMode):
    """Annotates each traced node with the index of its entry in ``sites``."""

    def __init__(self, module_paths: Mapping[int, str], root_code: CodeType) -> None:
        super().__init__()
        self.module_paths, self.root_code = module_paths, root_code
        self.sites: list[CallSite] = []
        self.detached: dict[int, Any] = {}
        self.traced_codes: set[CodeType] = set()
        self.gradient_error: str | None = None
        if not torch.is_grad_enabled():
            self.gradient_error = "it was traced with gradients disabled; use torch.enable_grad()"

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        stack = traceback.walk_stack(inspect.currentframe())
        frames = list(takewhile(lambda pair: pair[0].f_code is not self.root_code, stack))
        codes, kwargs = [frame.f_code for frame, _ in frames], kwargs or {}
        self.traced_codes.update(codes)
        # A property such as Tensor.T arrives as the __get__ method of its descriptor.
        is_property = getattr(function, "__name__", "") == "__get__"
        name = getattr(function.__self__ if is_property else function, "__name__", "call")
        name = name.partition(".")[0]
        if name == "__bool__" and any(code.co_name in _FALSE_BRANCHES for code in codes):
            return False
        if name in _FALSE_BRANCHES:
            with self:
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if _CUSTOM_FUNCTION_CODE in codes or name == "register_hook":
            self.gradient_error = (
                f"the autograd.Function or gradient hook at {find_user_location(frames)} has a"
                " custom backward; trace that as a function of its own"
            )
        # A program that cannot be differentiated needs no nodes that stop or keep gradients.
        records_gradient = torch.is_grad_enabled() or self.gradient_error is not None
        is_mutating = _mutates_float_tensor(name, args)
        keeps_gradient = is_mutating and not records_gradient
        site = CallSite(
            len(self.sites),
            name.strip("_"),
            self._find_module_path(frames),
            find_user_location(frames),
            records_gradient or keeps_gradient,
        )
        self.sites.append(site)
        if is_mutating and not self.detached.keys().isdisjoint(map(id, (args[0], args[0]._base))):
            # The exported program would give the original tensor no gradient afterwards.
            raise UnsupportedError(
                f"{name} at {site.location} mutates the result of detach(); clone() it first"
            )
        with annotate({ANNOTATION_KEY: site.index}):
            if name == "detach":
                result = function(*args, **kwargs)
                return self.detached.setdefault(id(result), result)
            if not keeps_gradient:
                return function(*args, **kwargs)
            # Under no_grad, a mutated tensor keeps the gradient of its previous values.
            previous = args[0].clone()
            result = function(*args, **kwargs)
            args[0].copy_(_straight_through(args[0], previous))
            return result

    def _find_module_path(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        methods = (frame for frame, _ in frames if frame.f_code.co_varnames[:1] == ("self",))
        owners = (id(frame.f_locals.get("self")) for frame in methods)
        return next((self.module_paths[x] for x in owners if x in self.module_paths), "")


def find_captured_values(function: Any) -> dict[str, Any]:
    """Return the modules and tensors that ``function`` refers to, by variable name.

    A module that is ``function`` itself, or that it wraps, has the empty name.
    """
    captured: dict[str, Any] = {}
    for name, value in list_reachable_values(function):
        if isinstance(value, torch.nn.Module | torch.Tensor):
            captured[create_unique_name(name, set(captured))] = value
    return captured


def list_reachable_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield ``function`` and each value that it refers to, with its variable name."""
    visited: dict[int, Any] = {}
    pending = [("", function)]
    for name, value in pending:
        if id(value) in visited:
            continue
        visited[id(value)] = value
        yield name, value
        pending.extend(_list_references(name, value))


def _list_references(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict) and name:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        tensor_types = torch.nn.Module | torch.Tensor
        yield from ((f"{name}.{key}", x) for key, x in items if isinstance(x, tensor_types))
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), *value.keywords.items()]
    elif inspect.ismethod(value):
        yield name, value.__self__
    elif inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        yield name, value.__wrapped__
    elif inspect.isfunction(value) and value.__globals__.get("__package__") != "torch":
        code = value.__code__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield variable, cell.cell_contents
        for variable in _list_global_names(code):
            target = value.__globals__.get(variable)
            if not inspect.isfunction(target) or target.__globals__ is value.__globals__:
                yield variable, target


def _list_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_global_names(constant)
