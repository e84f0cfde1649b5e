"""Random convolutions, pools and resizes, forward and backward, against the library."""

import numpy as np
import pytest

import jaxref
from jaxref.targets import onednn

from ..formats.onednn.dumps import load_dump, make_op

KINDS = ["Convolution", "ConvTranspose", "MaxPool", "AvgPool", "Interpolate"]


def format_shape(shape):
    return "x".join(map(str, shape))


def create_shape(layout, **extents):
    return [extent for letter in layout for extent in np.atleast_1d(extents[letter]).tolist()]


def generate_operators(directory, kind, rng):
    """Yield a forward operator, and those of its backward ones that the library can run."""
    rank, groups, data = rng.integers(1, 4), int(rng.integers(1, 3)), rng.choice(["NXC", "NCX"])

    def draw_per_axis(low, high):
        return rng.integers(low, high, rank, endpoint=True).tolist()

    x, kernel = create_shape(data, N=2, C=2 * groups, X=draw_per_axis(5, 8)), draw_per_axis(2, 3)
    inputs, dilations = [format_shape(x)], draw_per_axis(1, 2) if rng.random() < 0.5 else [1] * rank
    shared = {
        "data_format": data,
        **{
            "strides": draw_per_axis(1, 3),
            "pads_begin": draw_per_axis(0, 1),
            "pads_end": draw_per_axis(0, 1),
        },
        "auto_pad": rng.choice(["None", "None", "VALID", "SAME_UPPER", "SAME_LOWER"]),
    }
    if kind == "Interpolate":
        shared = {"data_format": data, "mode": rng.choice(["nearest", "linear"])}
        shared["sizes"] = draw_per_axis(1, 12)
    elif kind.endswith("Pool"):
        shared["kernel"] = kernel
        shared |= (
            {"dilations": dilations} if kind == "MaxPool" else {"exclude_pad": int(groups > 1)}
        )
    else:
        transposed = kind == "ConvTranspose"
        layout = rng.choice(["XOI", "IOX"] if transposed else ["XIO", "OIX"])
        w = create_shape(
            layout, X=kernel, I=2 * groups**transposed, O=3 * groups ** (not transposed)
        )
        inputs.append(format_shape(w))
        shared |= {"dilations": dilations, "groups": groups, "weights_format": layout}
    forward = make_op(kind, inputs, **shared)
    dy = format_shape(load_dump(directory, forward).outputs[0].shape)
    yield forward
    if kind == "MaxPool":
        yield make_op(kind, inputs, **shared, rounding_type="ceil")
    if kind in ("MaxPool", "Interpolate"):
        yield make_op(f"{kind}Backward", [inputs[0], dy], **shared)
    elif kind == "AvgPool":
        yield make_op("AvgPoolBackward", [dy], **shared, src_shape=x)
    elif kind == "Convolution":
        if groups == 1:
            yield make_op("ConvolutionBackwardData", [dy, inputs[1]], **shared, dst_shape=x)
        yield make_op("ConvolutionBackwardWeights", [inputs[0], dy], **shared, weights_shape=w)
    elif set(dilations) == {1}:
        yield make_op("ConvTransposeBackwardData", [dy, inputs[1]], **shared)
        # With SAME, oneDNN 3.13 pads for the extent of src, and so gives another gradient.
        if "SAME" not in shared["auto_pad"]:
            yield make_op(
                "ConvTransposeBackwardWeights", [inputs[0], dy], **shared, weights_shape=w
            )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_random_windows_agree_with_the_library(tmp_path, needs, kind, seed):
    needs(onednn.find_library(), "libdnnl")
    for operation in generate_operators(tmp_path, kind, np.random.default_rng(seed)):
        jaxref.assert_conforms(load_dump(tmp_path, operation), target="onednn")
