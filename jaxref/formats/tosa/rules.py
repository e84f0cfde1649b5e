"""Errors for the specification's ERROR_IF rules, and the limits of its levels."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxref.errors import JaxrefError, UnsupportedError


class IllegalGraphError(JaxrefError):
    """An ERROR_IF is violated. ``rules`` has the names that Arm's conformance tests use."""

    def __init__(self, message: str, rules: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.rules = frozenset(rules)


class DraftFeatureError(UnsupportedError):
    """A TOSA 1.1 file uses a feature for which 1.0 has the ERROR_IFs named in ``rules``."""

    def __init__(self, message: str, rules: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.rules = frozenset(rules)


@dataclass(frozen=True)
class Level:
    """The maximum sizes that an implementation of this level must support."""

    name: str
    rank: int
    kernel: int
    stride: int
    scale: int
    log2_size: int
    nesting: int
    tensor_list_size: int


LEVELS = {
    "8k": Level("8K", 6, 8192, 8192, 256, 31, 6, 64),
    "none": Level("none", 32, 2**31 - 1, 2**31 - 1, 2048, 63, 256, 256),
}
