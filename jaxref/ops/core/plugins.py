"""Importing the installed packages that add operators or variants."""

import functools
from importlib.metadata import entry_points

from jaxref.errors import JaxrefError

ENTRY_POINT_GROUP = "jaxref.plugins"


@functools.cache
def load_plugins() -> None:
    """Import the module that each entry point names, in the order of the entry points' names."""
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            entry.load()
        except Exception as error:
            package = "" if entry.dist is None else f" of the package {entry.dist.name}"
            raise JaxrefError(
                f"the plug-in {entry.name!r}{package} cannot be loaded:"
                f" {type(error).__name__}: {error}"
            ) from error
