import numpy as np
import pytest

import jaxref
from jaxref import JaxrefError, ops, viz


def test_the_report_explorer_starts_at_the_fault_and_follows_its_controls():
    model = jaxref.load(jaxref.example("digits_int8.tosa"))
    images = np.load(jaxref.example("digits_int8.input.npy"))
    dump = dict(np.load(jaxref.example("digits_int8.faulty.npz")))
    explorer = jaxref.check(model, images, dump, budget=0).explore()
    # The border of an 8x8 plane is 28 elements, and there are 16 channels.
    assert "conv2, sample 0: 448 of 1,024 elements fail" in explorer.status.value
    rendered_images = {bytes(explorer.image.value)}
    selections = {"channel": 15, "sample": 63, "tensor": "logits", "view": "error histogram"}
    for name, value in selections.items():
        explorer.controls[name].value = value
        rendered_images.add(bytes(explorer.image.value))
    assert len(rendered_images) == 5
    assert "logits, sample 63: 0 of 10" in explorer.status.value
    assert explorer.controls["channel"].options == ("all", *range(10))


def test_the_operator_explorer_recomputes_and_recovers_from_an_illegal_choice():
    x = np.ones((1, 6, 6, 1), "float32")
    explorer = jaxref.explore_operator(ops.max_pool, x, kernel=[2, 7, 3], padding=(0, 0))
    assert set(explorer.controls) == {"kernel", "overhang", "nan"}
    assert "float32[1, 3, 3, 1]" in explorer.status.value
    explorer.controls["kernel"].value = 7
    assert "more than the padded input" in explorer.status.value
    assert explorer.image.layout.display == "none"
    explorer.controls["kernel"].value = 3
    assert "float32[1, 2, 2, 1]" in explorer.status.value
    assert explorer.image.layout.display is None


def test_an_unknown_attribute_is_rejected():
    with pytest.raises(JaxrefError, match="staircase has no 'scales'"):
        jaxref.explore_operator(viz.staircase, scales=[1, 2])
