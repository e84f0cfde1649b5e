"""The dtype in which each element type is stored in an ``.npy`` file.

Saved reproducers import ``from_storage`` from this module, so it must stay here.
"""

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors.dtypes import get_element_type, is_integer, limits


def get_npy_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype that stores ``dtype`` in a ``.npy`` file, which supports only NumPy's.

    Sub-byte integers are widened to one byte. The floats of ``ml_dtypes`` are stored as raw bits.
    """
    if is_integer(dtype):
        return get_element_type(dtype).storage_dtype
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"V{dtype.itemsize}")


def to_storage(values: np.ndarray) -> np.ndarray:
    """Return ``values`` in the dtype that ``get_npy_dtype`` gives."""
    npy_dtype = get_npy_dtype(values.dtype)
    return values.astype(npy_dtype) if is_integer(values.dtype) else values.view(npy_dtype)


def from_storage(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Invert ``to_storage``. Return ``values`` unchanged unless they have the stored dtype."""
    if values.dtype == dtype or values.dtype != get_npy_dtype(dtype):
        return values
    if not is_integer(dtype):
        return values.view(dtype)
    low, high = limits(dtype)
    if values.size and (values.min() < low or values.max() > high):
        raise JaxrefError(
            f"values range from {values.min()} to {values.max()}, which exceeds {dtype.name}"
        )
    return values.astype(dtype)
