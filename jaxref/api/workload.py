"""The workload of a model that could not be loaded. A loaded one has ``Model.workload``."""

from jaxref.errors import UnsupportedError
from jaxref.runtime.workload import Workload, create_unsupported_workload


def describe_unsupported_workload(error: UnsupportedError) -> Workload:
    """Return a workload whose only entry is ``error``, listed as unsupported."""
    return create_unsupported_workload(str(error))
