"""Random valid ONNX nodes: ``GENERATORS[kind](NodeSampler(rng, kind))`` gives their arguments.

A generator returns the inputs and the attributes. As in ``make_single_node_model``, arrays become
model inputs, and lists and 1-tuples become initializers.
"""

import math

import numpy as np
from onnx import TensorProto, defs, helper
from onnx.numpy_helper import from_array

from jaxref.formats.onnx.schemas import OLDEST_OPSET
from jaxref.tensors import is_float, limits
from jaxref.tensors.dtypes import ELEMENT_TYPES

from .models import make_single_node_model

GENERATORS = {}
SCHEMAS = [each for each in defs.get_all_schemas_with_history() if not each.domain]
TYPE_CODES = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in ELEMENT_TYPES}


class NodeSampler:
    """Draws a version of one operator, then types that its schema allows, shapes and values."""

    def __init__(self, rng, kind):
        self.rng, self.kind, self.dtypes = rng, kind, {}
        versions = {max(x.since_version, OLDEST_OPSET) for x in SCHEMAS if x.name == kind}
        self.opset = self.draw_choice(*sorted(versions))
        self.schema = defs.get_schema(kind, self.opset)

    def draw_choice(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_int(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def draw_ints(self, low, high, count):
        return [self.draw_int(low, high) for _ in range(count)]

    def draw_optional(self, value):
        return self.draw_choice(value, None)

    def draw_shape(self, min_rank=0, max_rank=4, allow_empty=True):
        shape = self.draw_ints(1, 5, self.draw_int(min_rank, max_rank))
        if shape and allow_empty and self.rng.random() < 0.1:
            shape[self.rng.integers(len(shape))] = 0
        return shape

    def draw_broadcastable(self, shape):
        return [self.draw_choice(x, x, 1) for x in shape[self.draw_int(0, len(shape)) :]]

    def draw_axis(self, rank):
        return self.draw_int(-rank if self.opset >= 11 else 0, rank - 1)

    def draw_axes(self, rank, min_count=1):
        axes = self.rng.permutation(rank)[: self.draw_int(min(min_count, rank), rank)].tolist()
        return [axis - rank * self.draw_choice(0, self.opset >= 11) for axis in axes]

    def get_dtype(self, index):
        """Return the type of an input, or of output ``~index``, drawing it on first use."""
        formals = self.schema.inputs if index >= 0 else self.schema.outputs
        formal = formals[min(index, len(formals) - 1) if index >= 0 else ~index]
        allowed = [
            dtype
            for dtype, code in TYPE_CODES.items()
            if f"tensor({TensorProto.DataType.Name(code).lower()})" in formal.types
        ]
        return self.dtypes.setdefault(formal.type_str, self.draw_choice(*allowed))

    def draw_tensor(self, index, shape, low=-4, high=4):
        """Return values for an input. Some floats are integers or halves, to give ties."""
        dtype = self.get_dtype(index)
        if dtype == np.bool_:
            return np.asarray(self.rng.random(shape) < 0.6)
        low, high = max(low, limits(dtype)[0]), min(high, limits(dtype)[1])
        if not is_float(dtype):
            return self.rng.integers(math.ceil(low), high, shape, endpoint=True).astype(dtype)
        values = self.rng.uniform(low, high, shape)
        halves = np.clip(np.round(values * 2) / 2, low, high)
        return np.where(self.rng.random(shape) < 0.3, halves, values).astype(dtype)

    def build_model(self):
        """Return a model and its inputs. Attributes that this version lacks are dropped."""
        inputs, attributes = GENERATORS[self.kind](self)
        inputs, outputs = list(inputs[: self.schema.max_input]), attributes.pop("outputs", 1)
        # Several attributes became inputs in later versions.
        for index, formal in enumerate(self.schema.inputs):
            if (value := attributes.pop(formal.name.lower(), None)) is not None:
                inputs += [None] * (index + 1 - len(inputs))
                inputs[index] = value if len(np.ravel(value)) else (np.zeros(0, np.int64),)
        attributes = {
            name: value
            for name, value in attributes.items()
            if name in self.schema.attributes and value is not None and np.size(value)
        }
        outputs = min(outputs, self.schema.max_output)
        return make_single_node_model(self.kind, inputs, self.opset, outputs, **attributes)


def register_generator(kinds):
    def add_generator(generate):
        GENERATORS.update(dict.fromkeys(kinds.split(), generate))
        return generate

    return add_generator


@register_generator(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor"
    " Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu"
    " Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Swish Tan Tanh"
    " ThresholdedRelu"
)
def generate_unary(node):
    x = node.draw_tensor(0, node.draw_shape())
    if node.kind in ("IsInf", "IsNaN", "Abs", "Neg", "Ceil", "Floor", "Round", "Identity"):
        special = node.rng.choice([np.inf, -np.inf, np.nan], x.shape)
        if is_float(x.dtype):
            x = np.where(node.rng.random(x.shape) < 0.3, special, x.astype(float)).astype(x.dtype)
    attributes = {
        "alpha": node.draw_choice(0.25, 1.7),
        "approximate": "tanh",
        "beta": 0.3,
        "bias": node.draw_choice(0.0, 1.0),
        "detect_negative": 0,
        "detect_positive": 0,
        "end": node.draw_int(-6, 6),
        "gamma": 0.6,
        "lambd": 1.5,
        "start": node.draw_int(-6, 6),
    }
    return [x], {name: node.draw_optional(value) for name, value in attributes.items()}


@register_generator(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less"
    " LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
def generate_broadcasting(node):
    shape, count = node.draw_shape(), min(node.schema.max_input, node.draw_choice(1, 2, 3))
    shapes = [node.draw_broadcastable(shape) for _ in range(max(count, node.schema.min_input))]
    if node.kind == "PRelu" or (node.schema.since_version < 8 and node.schema.max_input > 3):
        shapes = [shape] * len(shapes) if node.kind != "PRelu" else [shape, shapes[1]]
    inputs = [node.draw_tensor(index, each) for index, each in enumerate(shapes)]
    if node.kind in ("Div", "Mod"):
        inputs[1][inputs[1] == 0] = 3
    elif node.kind in ("Pow", "BitShift"):
        low = 0 if not is_float(inputs[0].dtype) else -3
        inputs[1] = node.draw_tensor(1, shapes[1], low, 3 if node.kind == "Pow" else 70)
        if not is_float(inputs[0].dtype) and is_float(inputs[1].dtype):
            inputs[1] = np.asarray(np.floor(inputs[1]))
    fmod = 1 if is_float(inputs[0].dtype) else node.draw_choice(0, 1)
    return inputs, {"fmod": fmod, "direction": node.draw_choice("LEFT", "RIGHT")}


@register_generator("Clip")
def generate_clip(node):
    x = node.draw_tensor(0, node.draw_shape())
    if is_float(x.dtype) and x.size > 1:
        x.flat[:2] = -np.inf, np.inf
    bounds = [node.draw_optional(node.draw_tensor(0, [])) for _ in range(2)]
    return [x, *bounds], {} if node.opset >= 11 else {"min": node.draw_optional(-0.7)}


@register_generator("Cast CastLike")
def generate_cast(node):
    source, dtype = node.get_dtype(0), node.get_dtype(~0)
    low, high = -1000, 1000
    if is_float(source) and "int" in dtype.name:
        low, high = max(limits(dtype)[0], low), min(limits(dtype)[1], high)
    x = node.draw_tensor(0, node.draw_shape(), low * 0.75, int(high * 0.75))
    saturate = node.draw_optional(0) if "float8" in dtype.name else None
    return [x, np.zeros(1, dtype)], {"to": TYPE_CODES[dtype], "saturate": saturate}


def draw_window(node, rank):
    kernel = node.draw_ints(1, 3, rank)
    attributes = {"kernel_shape": kernel, "strides": node.draw_ints(1, 3, rank)}
    if node.rng.random() < 0.3:
        # onnxruntime crops the input where a SAME stride exceeds the kernel.
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
        return attributes | {"auto_pad": node.draw_choice("SAME_UPPER", "SAME_LOWER", "VALID")}
    return attributes | {
        "dilations": node.draw_optional(node.draw_ints(1, 2, rank)),
        "pads": [node.draw_int(0, size - 1) for size in kernel * 2],
    }


@register_generator("Conv ConvInteger QLinearConv")
def generate_conv(node):
    rank, group = node.draw_choice(1, 2, 2, 3), node.draw_choice(1, 2)
    attributes = draw_window(node, rank) | {"group": group}
    shape = [node.draw_choice(0, 1, 2, 2, 2), 3 * group, *node.draw_ints(5, 9, rank)]
    kernel_shape = [4, 3, *attributes["kernel_shape"]]
    if node.kind == "Conv":
        x, w = node.draw_tensor(0, shape), node.draw_tensor(1, kernel_shape)
        return [
            x,
            node.draw_choice(w, (w,)),
            node.draw_optional(node.draw_tensor(2, [4])),
        ], attributes
    x, w = draw_quantized(node, 0, shape), draw_quantized(node, 1, kernel_shape, [4])
    if node.kind == "ConvInteger":
        return [x[0], w[0], node.draw_optional(x[2]), node.draw_optional(w[2])], attributes
    bias = node.draw_optional(node.draw_tensor(8, [4], -999, 999))
    return [*x, *w, node.draw_tensor(6, [], 0.1, 0.9), node.draw_tensor(7, []), bias], attributes


def draw_quantized(node, operand_index, shape, channel_shape=()):
    """Return quantized values, their scale and their zero point."""
    is_scaled = node.kind.startswith("QLinear")
    index, parameter_shape = (
        operand_index * (3 if is_scaled else 1),
        node.draw_choice([], channel_shape),
    )
    # Within 7 bits, pairs of products cannot saturate the int16 of CPUs without VNNI.
    values, zero_point = (node.draw_tensor(index, x, -64, 127) for x in (shape, parameter_shape))
    scale = node.draw_tensor(index + 1, parameter_shape, 0.01, 0.1) if is_scaled else None
    return values, scale, zero_point


@register_generator("ConvTranspose")
def generate_conv_transpose(node):
    rank, group = node.draw_choice(1, 2, 3), node.draw_choice(1, 2)
    attributes, sizes = draw_window(node, rank) | {"group": group}, node.draw_ints(5, 7, rank)
    if "pads" in attributes:
        attributes["output_padding"] = [node.draw_int(0, x - 1) for x in attributes["strides"]]
        if node.rng.random() < 0.4:
            axes = zip(sizes, attributes["strides"], strict=True)
            shape = [(size - 1) * stride + node.draw_choice(0, 1) for size, stride in axes]
            attributes |= {"pads": None, "output_shape": shape}
    x = node.draw_tensor(0, [2, 4, *sizes])
    w = node.draw_tensor(1, [4, 3, *attributes["kernel_shape"]])
    return [x, w, node.draw_optional(node.draw_tensor(2, [3 * group]))], attributes


@register_generator("AveragePool LpPool MaxPool")
def generate_pool(node):
    rank = node.draw_choice(1, 2, 2, 3)
    attributes = draw_window(node, rank) | {"p": node.draw_choice(None, 1, 3)}
    attributes |= {name: node.draw_choice(0, 1) for name in ("count_include_pad", "storage_order")}
    attributes |= {"ceil_mode": node.draw_choice(0, int("pads" in attributes))}
    x = node.draw_tensor(0, [2, 3, *node.draw_ints(5, 9, rank)])
    return [x], attributes | {"outputs": node.draw_choice(1, 2)}


@register_generator("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def generate_global_pool(node):
    return [node.draw_tensor(0, node.draw_shape(3, 5, False))], {"p": node.draw_choice(None, 1, 3)}


@register_generator("MaxUnpool")
def generate_unpool(node):
    shape = node.draw_shape(3, 5, False)
    kernel = node.draw_ints(1, 3, len(shape) - 2)
    indices = node.rng.permutation(math.prod(shape + kernel))[: math.prod(shape)].reshape(shape)
    return [node.draw_tensor(0, shape), indices], {"kernel_shape": kernel, "strides": kernel}


@register_generator("MatMul MatMulInteger QLinearMatMul")
def generate_matmul(node):
    # onnxruntime leaves an empty integer sum uninitialized.
    *batch_shape, rows, inner, columns = node.draw_shape(3, 5, node.kind == "MatMul")
    a_shape = node.draw_choice([inner], *[[*node.draw_broadcastable(batch_shape), rows, inner]] * 3)
    b_shape = node.draw_choice(
        [inner], *[[*node.draw_broadcastable(batch_shape), inner, columns]] * 3
    )
    if node.kind == "MatMul":
        return [node.draw_tensor(0, a_shape), node.draw_tensor(1, b_shape)], {}
    a = draw_quantized(node, 0, a_shape)
    b = draw_quantized(node, 1, b_shape, b_shape[1:] if len(b_shape) == 2 else [])
    if node.kind == "MatMulInteger":
        return [a[0], b[0], node.draw_optional(a[2]), node.draw_optional(b[2])], {}
    return [*a, *b, node.draw_tensor(6, [], 0.1, 0.9), node.draw_tensor(7, [])], {}


@register_generator("Gemm")
def generate_gemm(node):
    rows, inner, columns = node.draw_shape(3, 3)
    transposes = {"transA": node.draw_choice(0, 1), "transB": node.draw_choice(0, 1)}
    a, b = node.draw_tensor(0, [rows, inner]), node.draw_tensor(1, [inner, columns])
    c = node.draw_tensor(2, node.draw_broadcastable([rows, columns]))
    inputs = [a.T if transposes["transA"] else a, b.T if transposes["transB"] else b]
    factors = {"alpha": node.draw_choice(None, 0.3), "beta": node.draw_choice(None, 0.0, 1.7)}
    return [*inputs, c if node.opset < 11 else node.draw_optional(c)], transposes | factors


@register_generator("Einsum")
def generate_einsum(node):
    equations = (
        "bhqd,bhkd->bhqk ...ij,...jk iij,jk->ki ab,bc,cd->ad cb,ba i,j ab,cb-> ii ,i ...i->..."
    )
    equation = node.draw_choice(*equations.split())
    terms = equation.partition("->")[0].replace("...", "yz").split(",")
    extents = {letter: node.draw_int(1, 4) for letter in "".join(terms)}
    return [node.draw_tensor(0, [extents[x] for x in term]) for term in terms], {
        "equation": equation
    }


@register_generator("DequantizeLinear QuantizeLinear")
def generate_quantization(node):
    shape = node.draw_shape(1, 3)
    axis, block_size, parameter_shape = node.draw_axis(len(shape)), None, []
    if node.opset >= 21 and shape[axis] > 2 and node.draw_choice(False, True):
        block_size, parameter_shape = 2, list(shape)
        parameter_shape[axis] = -(-shape[axis] // 2)
    elif node.opset >= 13:
        parameter_shape = node.draw_choice([], [shape[axis]])
    x, scale = node.draw_tensor(0, shape, -99, 99), node.draw_tensor(1, parameter_shape, 0.1, 2)
    has_offset = not is_float(node.get_dtype(2)) and node.get_dtype(2) != np.int32
    zero_point = node.draw_tensor(2, parameter_shape, -9 * has_offset, 9 * has_offset)
    attributes = {"axis": axis, "block_size": block_size, "saturate": node.draw_optional(0)}
    return [x, (scale,), node.draw_optional((zero_point,))], attributes


@register_generator("DynamicQuantizeLinear")
def generate_dynamic_quantization(node):
    low, high = node.draw_choice((-4, 4), (1, 3), (-3, -1), (0, 0))
    return [node.draw_tensor(0, node.draw_shape(0, 3, False), low, high)], {"outputs": 3}


@register_generator("BatchNormalization GroupNormalization InstanceNormalization")
def generate_channel_norm(node):
    shape = node.draw_shape(2 if node.kind == "BatchNormalization" else 3, 6, False)
    group_count, shape[1] = node.draw_choice(1, 2), 4
    count = group_count if node.kind == "GroupNormalization" and node.opset < 21 else 4
    inputs = [node.draw_tensor(0, shape), *(node.draw_tensor(x, [count]) for x in (1, 2, 3))]
    training_mode = node.draw_choice(0, int("training_mode" in node.schema.attributes))
    return [*inputs, node.draw_tensor(4, [count], 0.1, 2)], {
        "epsilon": node.draw_optional(0.1),
        "momentum": node.draw_optional(0.6),
        "num_groups": group_count,
        "training_mode": training_mode,
        "outputs": 1 + 2 * training_mode,
    }


@register_generator("LayerNormalization RMSNormalization")
def generate_layer_norm(node):
    shape = node.draw_shape(1, 4, False)
    axis = node.draw_axis(len(shape))
    parameter_shape = node.draw_choice(shape[axis:], node.draw_broadcastable(shape))
    scale, bias = (node.draw_tensor(index, parameter_shape) for index in (1, 2))
    attributes = {
        "axis": axis,
        "epsilon": node.draw_optional(0.1),
        "outputs": node.draw_choice(1, 2, 3),
    }
    # onnxruntime crashes on a float16 node whose bias is named "".
    return [node.draw_tensor(0, shape), scale, bias][: node.draw_choice(2, 3)], attributes


@register_generator("LRN MeanVarianceNormalization")
def generate_image_norm(node):
    attributes = {"alpha": 0.5, "beta": 0.6, "bias": 2.0, "axes": [2, 3]}
    attributes = {name: node.draw_optional(value) for name, value in attributes.items()}
    x = node.draw_tensor(0, node.draw_ints(3, 6, 4))
    return [x], attributes | {"size": node.draw_choice(1, 3, 5)}


@register_generator("ArgMax ArgMin CumSum Flatten Hardmax LogSoftmax LpNormalization Softmax TopK")
def generate_along_axis(node):
    shape = node.draw_shape(1)
    axis = node.draw_axis(len(shape))
    shape[axis] = shape[axis] or int(node.kind.startswith(("Arg", "TopK")))
    flags = "exclusive keepdims largest reverse select_last_index".split()
    count = node.draw_int(min(shape[axis], 1), shape[axis])
    return [node.draw_tensor(0, shape)], {name: node.draw_choice(None, 0, 1) for name in flags} | {
        "axis": (axis,) if node.kind == "CumSum" else axis,
        "k": [count] if node.opset >= 10 else count,
        "p": node.draw_choice(None, 1),
        "outputs": 2,
    }


@register_generator(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd"
    " ReduceSum ReduceSumSquare"
)
def generate_reduction(node):
    shape = node.draw_shape(allow_empty=node.kind != "ReduceMean" and is_float(node.get_dtype(0)))
    bounds = {"ReduceLogSum": (1, 4), "ReduceProd": (-1.5, 1)}.get(node.kind, (-4, 4))
    flags = {name: node.draw_choice(None, 0, 1) for name in ("keepdims", "noop_with_empty_axes")}
    axes = node.draw_choice(None, *[node.draw_axes(len(shape), 0)] * 3)
    return [node.draw_tensor(0, shape, *bounds)], flags | {"axes": axes}


@register_generator("Resize Upsample")
def generate_resize(node):
    modes = "half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize".split()
    coordinates = node.draw_choice(*modes, *["half_pixel_symmetric"] * (node.opset >= 19))
    mode = node.draw_choice("nearest", "linear", *["cubic"] * (node.opset >= 11))
    mode = mode if is_float(node.get_dtype(0)) else "nearest"
    shape = [1, 2, *node.draw_ints(3, 12, 2)]
    x, factors = node.draw_tensor(0, shape), (0.5, 0.6, 0.7, 1.5, 1.7, 2.0, 3.0)
    if node.opset < 11:
        factors = node.draw_choice(
            factors[3:], factors[3:] if node.kind == "Upsample" else factors[:3]
        )
    scales = [1.0, 1.0, node.draw_choice(*factors), node.draw_choice(*factors)]
    if node.opset < 11:
        return [x], {"scales": scales, "mode": mode}
    empty, sizes = (np.zeros(0, np.float32),), [1, 2, *node.draw_ints(1, 20, 2)]
    inputs = node.draw_choice([x, empty, scales], [x, empty, empty, sizes])
    if coordinates == "tf_crop_and_resize":
        inputs = [x, [0.0, 0.0, 0.25, -0.125, 1.0, 1.0, 0.75, 1.25], empty, sizes]
    return inputs, {
        "mode": mode,
        "antialias": node.draw_choice(0, int(mode != "nearest")),
        "coordinate_transformation_mode": coordinates,
        "cubic_coeff_a": node.draw_optional(-0.5),
        "exclude_outside": node.draw_choice(0, int(mode == "cubic")),
        "extrapolation_value": node.draw_optional(1.0),
        "nearest_mode": node.draw_choice(None, "round_prefer_ceil", "floor", "ceil"),
    }


@register_generator("Slice")
def generate_slice(node):
    shape = node.draw_shape(1)
    axes = node.draw_optional(node.draw_axes(len(shape)))
    count = len(axes or shape)
    starts, ends = (
        [node.draw_choice(*node.draw_ints(-6, 6, 4), 2**62, -(2**62)) for _ in range(count)]
        for _ in range(2)
    )
    steps = node.draw_optional([node.draw_choice(-3, -1, 1, 2) for _ in range(count)])
    attributes = {"starts": starts, "ends": ends, "axes": axes, "steps": steps}
    return [node.draw_tensor(0, shape)], attributes


@register_generator("Pad")
def generate_pad(node):
    shape = node.draw_ints(7, 8, node.draw_int(1, 3))
    axes = node.draw_optional(node.draw_axes(len(shape))) if node.opset >= 18 else None
    return [node.draw_tensor(0, shape), None, node.draw_optional(node.draw_tensor(0, []))], {
        "axes": axes,
        "mode": node.draw_choice(None, "edge", "reflect", *["wrap"] * (node.opset >= 19)),
        "pads": node.draw_ints(-2, 2, 2 * len(axes or shape)),
        "value": node.draw_optional(0.7),
    }


@register_generator("CenterCropPad")
def generate_center_crop(node):
    shape = node.draw_shape(1, 3, False)
    axes = node.draw_optional(node.draw_axes(len(shape)))
    return [node.draw_tensor(0, shape), node.draw_ints(1, 8, len(axes or shape))], {"axes": axes}


@register_generator("Concat")
def generate_concat(node):
    shape = node.draw_shape(1)
    axis, inputs = node.draw_axis(len(shape)), []
    for _ in range(node.draw_int(1, 3)):
        shape[axis] = node.draw_int(0, 3)
        inputs.append(node.draw_tensor(0, shape))
    return inputs, {"axis": axis}


@register_generator("Split")
def generate_split(node):
    shape, count = node.draw_shape(1), node.draw_int(1, 3)
    axis, sizes = node.draw_axis(len(shape)), node.draw_optional(node.draw_ints(0, 3, count))
    shape[axis] = sum(sizes) if sizes else 3 * count - node.draw_choice(0, int(node.opset >= 18))
    attributes = {"axis": axis, "split": sizes, "num_outputs": None if sizes else count}
    return [node.draw_tensor(0, shape)], attributes | {"outputs": count}


@register_generator("Reshape")
def generate_reshape(node):
    shape = node.draw_shape()
    extents = node.rng.permutation([*shape, 1]).tolist()
    if 0 not in shape:
        extents[-1] = node.draw_choice(extents[-1], -1)
        extents = node.draw_choice(extents, [0, -1] if shape else [])
    attributes = {"shape": extents, "allowzero": int(0 in shape)}
    return [node.draw_tensor(0, shape)], attributes


@register_generator("Squeeze Unsqueeze")
def generate_squeeze(node):
    shape = node.draw_shape(1)
    axes = node.draw_axes(len(shape))
    if node.kind == "Unsqueeze":
        return [node.draw_tensor(0, shape[len(axes) :])], {"axes": axes}
    for axis in axes:
        shape[axis] = 1
    return [node.draw_tensor(0, shape)], {"axes": node.draw_optional(axes)}


@register_generator("Expand Tile Transpose")
def generate_rearrangement(node):
    shape = node.draw_shape()
    x = node.draw_tensor(0, node.draw_broadcastable(shape) if node.kind == "Expand" else shape)
    return [x], {
        "perm": node.draw_optional(node.rng.permutation(len(shape)).tolist()),
        "repeats": node.draw_ints(0, 3, len(shape)),
        "shape": node.draw_broadcastable(shape),
    }


@register_generator("DepthToSpace SpaceToDepth")
def generate_blocks(node):
    size = node.draw_int(1, 3)
    x = node.draw_tensor(0, [2, 2 * size**2, size, 2 * size])
    return [x], {"blocksize": size, "mode": node.draw_optional("CRD")}


@register_generator("EyeLike Trilu")
def generate_diagonal(node):
    k, is_eye = node.draw_optional(node.draw_int(-6, 6)), node.kind == "EyeLike"
    return [node.draw_tensor(0, node.draw_shape(2, 2 if is_eye else 4))], {
        "dtype": node.draw_optional(TensorProto.INT32),
        "k": k if is_eye or k is None else (k,),
        "upper": node.draw_optional(0),
    }


@register_generator("Constant ConstantOfShape")
def generate_constant(node):

    shape, dtype = node.draw_shape(), node.get_dtype(~0)
    if node.kind == "Constant":
        return [], {"value": from_array(node.rng.integers(0, 5, shape).astype(dtype))}
    return [], {"input": shape, "value": node.draw_optional(from_array(np.ones(1, dtype)))}


@register_generator("Range")
def generate_range(node):
    start, limit = (node.draw_tensor(0, [], -9, 9) for _ in range(2))
    delta = node.draw_tensor(0, [], *node.draw_choice((0.7, 3), (-3, -1)))
    # onnxruntime adds delta repeatedly, which is exact only for values with few bits.
    start, delta = (np.asarray(np.round(x * 8) / 8, x.dtype) for x in (start, delta))
    return [(start,), (limit,), (delta,)], {}


@register_generator("BlackmanWindow HammingWindow HannWindow")
def generate_window(node):
    attributes = {"output_datatype": node.draw_optional(TensorProto.DOUBLE)}
    return [(node.draw_tensor(0, [], 2, 40),)], attributes | {"periodic": node.draw_optional(0)}


def draw_indices(node, shape, extent):
    return node.draw_tensor(1, shape, -extent if node.opset >= 11 else 0, extent - 1)


@register_generator("Gather")
def generate_gather(node):
    shape = node.draw_shape(1, 3, False)
    axis = node.draw_axis(len(shape))
    indices = draw_indices(node, node.draw_shape(0, 2), shape[axis])
    return [node.draw_tensor(0, shape), indices], {"axis": axis}


def draw_reduction(node):
    reductions = ["add", "mul"] * (node.opset >= 16) + ["max", "min"] * (node.opset >= 18)
    return node.draw_choice(None, *reductions) if "reduction" in node.schema.attributes else None


@register_generator("GatherElements Scatter ScatterElements")
def generate_elements(node):
    shape = node.draw_shape(1, 3, False)
    axis, reduction = node.draw_axis(len(shape)), draw_reduction(node)
    index_shape = [node.draw_int(1, extent) for extent in shape]
    # Without a reduction, no index may be repeated along the axis.
    may_repeat = reduction or node.kind == "GatherElements"
    index_shape[axis] = node.draw_int(0, 6 if may_repeat else 1)
    indices, updates = (
        draw_indices(node, index_shape, shape[axis]),
        node.draw_tensor(0, index_shape),
    )
    return [node.draw_tensor(0, shape), indices, updates], {"axis": axis, "reduction": reduction}


@register_generator("GatherND ScatterND")
def generate_tuples(node):
    shape, reduction = node.draw_shape(1, 4, False), draw_reduction(node)
    batch_rank = node.draw_int(0, len(shape) - 1) * ("batch_dims" in node.schema.attributes)
    end = node.draw_int(batch_rank + 1, len(shape))
    may_repeat = reduction or node.kind == "GatherND"
    rows = shape[:batch_rank] + (node.draw_shape(0, 2) if may_repeat else [1])
    indices = np.stack([draw_indices(node, rows, x) for x in shape[batch_rank:end]], -1)
    inputs = [node.draw_tensor(0, shape), indices, node.draw_tensor(0, rows + shape[end:])]
    return inputs, {"batch_dims": batch_rank, "reduction": reduction}


@register_generator("OneHot")
def generate_one_hot(node):
    shape = node.draw_shape(1, 3)
    # onnxruntime has kernels for few of the combinations of types.
    if node.draw_choice(False, True):
        node.dtypes = dict.fromkeys(("T1", "T2", "T3"), np.dtype(node.draw_choice("i8", "f4")))
    indices = node.draw_tensor(0, shape, -6 * (node.opset >= 11), 6)
    inputs = [
        indices,
        (node.draw_tensor(1, node.draw_choice([], [1]), 1, 5),),
        node.draw_tensor(2, [2]),
    ]
    return inputs, {"axis": node.draw_optional(node.draw_axis(len(shape) + 1))}


@register_generator("TensorScatter")
def generate_cache_update(node):
    shape = node.draw_shape(2, 4, False)
    axis, mode = node.draw_int(1, len(shape) - 1), node.draw_optional("circular")
    cache, extent = node.draw_tensor(0, shape), shape[axis]
    shape[axis] = node.draw_int(1, extent)
    starts = node.draw_optional(
        node.draw_tensor(2, shape[:1], 0, 9 if mode else extent - shape[axis])
    )
    return [cache, node.draw_tensor(0, shape), starts], {"axis": axis, "mode": mode}


@register_generator("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def generate_loss(node):
    shape, ignore_index = node.draw_shape(2, 4, False), node.draw_choice(None, 0, -100)
    labels = node.draw_tensor(1, shape[:1] + shape[2:], 0, shape[1] - 1)
    if ignore_index is not None:
        labels.flat[1::3] = ignore_index
    weights = node.draw_optional(node.draw_tensor(2, shape[1:2], 0.5, 2))
    return [node.draw_tensor(0, shape), labels, weights], {
        "ignore_index": ignore_index,
        "reduction": node.draw_choice(None, "none", "sum"),
        "outputs": node.draw_choice(1, 2),
    }


@register_generator("Attention")
def generate_attention(node):
    batch_size, key_heads, group_size, queries, keys = node.draw_ints(1, 3, 5)
    heads, cache = key_heads * group_size, node.draw_choice(None, "past", "lengths")
    past_count = node.draw_int(1, 3) * (cache == "past")
    node.dtypes["T2"] = node.get_dtype(0)
    node.dtypes["U"] = node.draw_choice(np.dtype(bool), node.get_dtype(0))
    shapes = (heads, queries, 4), (key_heads, keys, 4), (key_heads, keys, 6)
    inputs = [node.draw_tensor(0, [batch_size, *shape], -2, 2) for shape in shapes]
    mask_shape = [*node.draw_broadcastable([batch_size, heads]), queries, past_count + keys]
    inputs += [node.draw_optional(node.draw_tensor(3, mask_shape)), None, None, None]
    if cache == "past":
        inputs[4:6] = (node.draw_tensor(0, [batch_size, key_heads, past_count, x]) for x in (4, 6))
    elif cache == "lengths":
        inputs[6] = node.rng.integers(0, keys, batch_size, endpoint=True)
    attributes = {"is_causal": 1, "scale": 0.3, "softcap": 1.5, "softmax_precision": 1}
    attributes = {name: node.draw_optional(value) for name, value in attributes.items()}
    if node.draw_choice(False, True):
        inputs[:3] = (x.swapaxes(1, 2).reshape(batch_size, x.shape[2], -1) for x in inputs[:3])
        attributes |= {"q_num_heads": heads, "kv_num_heads": key_heads}
    return inputs, attributes | {
        "left_window_size": node.draw_int(-1, 2),
        "qk_matmul_output_mode": node.draw_int(0, 3),
        "outputs": node.draw_choice(3, 4) if cache == "past" else 1,
    }


@register_generator("RotaryEmbedding")
def generate_rotation(node):
    batch_size, heads, length = node.draw_ints(1, 3, 3)
    rotated_count = node.draw_choice(None, 2, 4)
    shape = node.draw_choice([batch_size, heads, length, 6], [batch_size, length, heads * 6])
    position_ids = node.draw_optional(node.rng.integers(0, 5, (batch_size, length)))
    rows = [batch_size, length] if position_ids is None else [5]
    caches = [node.draw_tensor(0, [*rows, (rotated_count or 6) // 2], -1, 1) for _ in range(2)]
    return [node.draw_tensor(0, shape), *caches, position_ids], {
        "interleaved": node.draw_optional(1),
        "num_heads": heads if len(shape) == 3 else None,
        "rotary_embedding_dim": rotated_count,
    }
