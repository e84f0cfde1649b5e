import jax
import jax.numpy as jnp
import numpy as np
import pytest

# They have no examples, and import tosa-tools or PyTorch, which may be absent.
collect_ignore = [
    "jaxref/formats/torch/call_sites.py",
    "jaxref/formats/torch/exporting.py",
    "jaxref/tosa_sut.py",
]


@pytest.fixture(autouse=True, scope="session")
def _names_for_doctests(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)
