"""One-layer faults, injected by editing an ONNX graph in place."""

import re

import numpy as np
from onnx import TensorProto, helper, numpy_helper

TUNED_FAULTS = ("weight_noise", "output_gain", "channel_scale_noise", "bias_noise")
NATURAL_FAULTS = ("dropped_bias", "zeroed_channel", "dropped_k_tail")
PRODUCT_OPERATORS = ("Conv", "Gemm", "MatMul", "ConvInteger", "MatMulInteger")


class GraphEditor:
    def __init__(self, graph):
        self.graph = graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers = {name: node for node in graph.node for name in node.input}

    def find_initializer(self, name):
        """Return the initializer that the tensor is a copy or a dequantization of, or None."""
        node = self.producers.get(name)
        if node and node.op_type in ("Identity", "Reshape", "DequantizeLinear"):
            return self.find_initializer(node.input[0])
        return self.initializers.get(name)

    def find_bias(self, node):
        if node.op_type in ("Conv", "Gemm") and len(node.input) > 2:
            return self.find_initializer(node.input[2])
        while node := self.consumers.get(node.output[0]):
            if node.op_type == "Add":
                return self.find_initializer(node.input[0]) or self.find_initializer(node.input[1])
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear", "Cast", "Mul"):
                break
        return None

    def find_zero_point(self, node):
        """Return the initializer of the zero point of the node's weights, or None."""
        if node.op_type.endswith("Integer"):
            return self.initializers[node.input[3]]
        producer = self.producers.get(node.input[1])
        is_quantized = producer and producer.op_type == "DequantizeLinear"
        return self.initializers[producer.input[2]] if is_quantized else None

    def list_layers(self):
        # Softmax cancels the bias of a key projection, so a fault there could have no effect.
        return [
            node
            for node in self.graph.node
            if node.op_type in PRODUCT_OPERATORS
            and self.find_initializer(node.input[1])
            and self.find_bias(node)
            and not re.search("/(key|k_proj)/", node.name)
        ]

    def add_constant(self, name, value):
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def append_operators(self, node, operators):
        """Apply (op_type, *inputs) tuples to the node's output in float32.

        The input "x" is that output, and "y" is the result of the preceding tuple.
        """
        output, prefix = node.output[0], f"{node.output[0]}_fault"
        node.output[0] = prefix
        names = {"x": f"{prefix}_float", "y": f"{prefix}_float"}
        nodes = [helper.make_node("Cast", [prefix], [names["x"]], to=TensorProto.FLOAT)]
        for index, (op_type, *operands) in enumerate(operators):
            inputs = [
                names[each]
                if isinstance(each, str)
                else self.add_constant(f"{prefix}_{index}_{operand_index}", each)
                for operand_index, each in enumerate(operands)
            ]
            names["y"] = f"{prefix}_{index}"
            nodes.append(helper.make_node(op_type, inputs, [names["y"]]))
        nodes.append(helper.make_node("CastLike", [names["y"], prefix], [output]))
        for index, each in enumerate(nodes, list(self.graph.node).index(node) + 1):
            self.graph.node.insert(index, each)


def write_initializer(tensor, values):
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind in "iu":
        values = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values).astype(dtype), tensor.name))


def replace_activation(editor, depth):
    """Replace ReLU by leaky ReLU, GELU's erf by its tanh approximation, or tanh by hard tanh."""
    nodes = [node for node in editor.graph.node if node.op_type in ("Relu", "Erf", "Tanh")]
    node, slope = nodes[int(depth * len(nodes))], 2 / np.sqrt(np.pi)
    polynomial = [("Mul", "x", "x"), ("Mul", "y", 2 * 0.044715 * slope), ("Add", "y", slope)]
    operators = {
        "Relu": [("Mul", "x", 0.01), ("Max", "x", "y")],
        "Erf": [*polynomial, ("Mul", "x", "y"), ("Tanh", "y")],
        "Tanh": [("Clip", "x", -1, 1)],
    }[node.op_type]
    node.op_type = "Identity"
    editor.append_operators(node, operators)
    return node.name


def inject_fault(model, kind, depth, strength=None):
    """Edit the layer at the relative depth in [0, 1), and return its node's name."""
    editor, generator = GraphEditor(model.graph), np.random.default_rng(int(depth * 1e6))
    if kind == "activation_approximation":
        return replace_activation(editor, depth)
    layers = editor.list_layers()
    node = layers[int(depth * len(layers))]
    tensor, zero_point = editor.find_initializer(node.input[1]), editor.find_zero_point(node)
    weights = numpy_helper.to_array(tensor).astype(np.float64)
    # Per-channel zero points are all 0, because those weights are quantized symmetrically.
    zero = float(numpy_helper.to_array(zero_point).flat[0]) if zero_point else 0
    is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
    # This view of the weights has the output channels on axis 0 and the input channels on axis 1.
    channels = weights if weights.ndim > 2 or is_transposed else weights.T
    if kind == "weight_noise":
        rms = np.sqrt(np.mean((weights - zero) ** 2))
        weights += strength * rms * generator.standard_normal(weights.shape)
        if zero_point:  # Stochastic rounding keeps the effect continuous below one step.
            weights = np.floor(weights + generator.random(weights.shape))
    elif kind == "zeroed_channel":
        channels[generator.integers(len(channels))] = zero
    elif kind == "dropped_k_tail":
        channels[:, -max(channels.shape[1] // 64, 1) :] = zero
    elif kind == "dropped_bias":
        bias = editor.find_bias(node)
        write_initializer(bias, np.zeros(bias.dims))
    elif kind == "wrong_zero_point":
        write_initializer(zero_point, np.full(zero_point.dims, zero + 1))
    else:
        noise = strength * generator.standard_normal((len(channels),) + (1,) * (weights.ndim - 2))
        operator = {
            "output_gain": ("Mul", "x", 1 + strength),
            "channel_scale_noise": ("Mul", "x", 1 + noise),
            "bias_noise": ("Add", "x", noise),
        }[kind]
        last_node = node
        if node.op_type.endswith("Integer"):  # A Cast and a Mul dequantize the accumulator.
            last_node = editor.consumers[editor.consumers[node.output[0]].output[0]]
        editor.append_operators(last_node, [operator])
    write_initializer(tensor, weights)
    return node.name


def perturb_activations(model, seed):
    """Add relative noise of 1e-6 to each quantizer's input, as another summation order would."""
    graph = model.graph
    computed_names = {name for node in graph.node for name in node.output}
    for index, node in reversed(list(enumerate(graph.node))):
        is_quantizer = node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")
        if is_quantizer and node.input[0] in computed_names:
            source, noise, result = node.input[0], f"noise_{index}", f"perturbed_{index}"
            options = {"mean": 1.0, "scale": 1e-6, "seed": float(seed * 10_000 + index)}
            node.input[0] = result
            graph.node.insert(index, helper.make_node("Mul", [source, noise], [result]))
            noise_node = helper.make_node("RandomNormalLike", [source], [noise], **options)
            graph.node.insert(index, noise_node)
    return model
