import jax
import numpy as np
import pytest

from jaxref.errors import JaxrefError
from jaxref.ops.dropout import drop, dropout_mask, philox

# oneDNN's random words for seed 123456, by offset.
DRAWS = {
    1: [0x7A912BBE, 0x0C123E77, 0x805F2AD1, 0xED0E542C, 0xD22EC85F, 0x46881F82],
    0: [*[0x4F72727F] * 4, *[0x4484CCCC] * 4, 0x06603871],
}


def test_philox_gives_its_published_known_answer():
    zero = np.uint32(0)
    with jax.enable_x64(True):
        words = philox([zero] * 4, [zero] * 2)
    assert list(map(int, words)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("offset", DRAWS)
def test_an_element_is_kept_exactly_when_its_draw_is_above_the_probability(offset):
    draws = np.array(DRAWS[offset])
    for threshold in (*(draws - 1), *(draws + 1)):
        probability = np.array([threshold / (2**32 - 1)])
        kept = dropout_mask(np.int64(123456), np.int64(offset), probability, shape=draws.shape)
        assert kept.tolist() == (draws > threshold).tolist()


@pytest.mark.parametrize("probability", [0.0, 0.25, 1.0])
def test_the_mean_is_kept_unless_everything_is_dropped(probability):
    kept = dropout_mask(np.int64(2**40 + 5), np.int64(7), probability, shape=(200, 200))
    y = drop(np.ones((200, 200), "f"), kept, np.float32(probability))
    assert np.mean(kept) == pytest.approx(1 - probability, abs=0.01)
    assert np.mean(y) == pytest.approx(float(probability < 1), abs=0.02)


def test_a_probability_above_one_is_rejected():
    with pytest.raises(JaxrefError, match=r"probability is 1\.5"):
        dropout_mask(1, 1, 1.5, shape=(2,))
