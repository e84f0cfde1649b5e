import numpy as np
import pytest

from jaxref import ops


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 8), (1, 64, 128)])
def test_the_transform_is_numpys_without_its_normalisation(rng, shape, inverse):
    real, imag = rng.standard_normal((2, *shape), np.float32)
    x = real + 1j * imag.astype(float)
    expected = np.fft.ifft2(x, norm="forward") if inverse else np.fft.fft2(x)
    for part in ("real", "imag"):
        y = ops.fft2(real, imag, part=part, inverse=inverse)
        np.testing.assert_allclose(y, getattr(expected, part), rtol=1e-6, atol=1e-9)


def test_real_data_gives_half_the_columns(rng):
    x = rng.standard_normal((4, 8), np.float32)
    np.testing.assert_allclose(ops.fft2(x, part="imag"), np.fft.rfft2(x).imag, atol=1e-5)
