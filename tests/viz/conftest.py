import itertools

import numpy as np
import pytest
from matplotlib.text import Text


@pytest.fixture(scope="session")
def read_texts():
    """Draw a figure, check that none of its texts overlap, and return them as they are shown."""

    def draw_and_read(figure):
        drawn, draw = [], Text.draw

        def record_text(text, renderer):
            if text.get_visible() and text.get_text().strip():
                rendered = text._preprocess_math(text.get_text())[0]
                drawn.append((rendered, text.get_window_extent(renderer).padded(-1), text))
            draw(text, renderer)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Text, "draw", record_text)
            figure.canvas.draw()
        upright = [each for each in drawn if each[2].get_rotation() % 90 == 0]
        pairs = itertools.combinations(upright, 2)
        assert [(a[0], b[0]) for a, b in pairs if a[1].overlaps(b[1])] == []
        return [each[0] for each in drawn]

    return draw_and_read


@pytest.fixture(scope="session")
def read_pixels():
    """Draw a figure, and return the RGB pixels inside one of its axes."""

    def draw_and_read(ax):
        ax.figure.canvas.draw()
        image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
        left, bottom, right, top = np.round(ax.get_window_extent().extents).astype(int)
        return image[bottom:top, left:right][::-1]

    return draw_and_read
