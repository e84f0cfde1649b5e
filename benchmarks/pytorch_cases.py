"""The cases of ``pytorch_coverage``: PyTorch's own test inputs, and ``transformers`` layers."""

import copy
import random
import re
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OUTSIDE_FIELD = re.compile(
    "dropout|rrelu|rnn|gru|lstm|pad|shuffle|fold|one_hot|pdist|pairwise_distance|cosine_similarity",
    re.IGNORECASE,
)
"""Everything else in ``nn`` is a convolution, pool, linear layer, norm, activation, attention,
embedding, interpolation or loss."""


@dataclass
class Case:
    name: str
    function: object
    inputs: list
    description: str = ""

    def run(self, seed=0):
        """Return PyTorch's results, without changing the case's tensors and modules."""
        function, inputs = copy.deepcopy((self.function, self.inputs))
        torch.manual_seed(seed)
        return [x.detach() for x in function(*inputs)]


def make_case(name, function, args, kwargs):
    """Return the case in which every tensor among the arguments is an input."""
    leaves, structure = tree_flatten((list(args), dict(kwargs)))
    indices = [index for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def call_function(*inputs, function):
        replaced = dict(zip(indices, inputs, strict=True))
        args, kwargs = tree_unflatten([replaced.get(*x) for x in enumerate(leaves)], structure)
        return [x for x in tree_leaves(function(*args, **kwargs)) if x is not None]

    shapes = [f"T{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in leaves]
    description = str(tree_unflatten(shapes, structure))
    if isinstance(function, torch.nn.Module):
        description = f"({function.extra_repr()}) training={function.training} {description}"
    inputs = [leaves[index].detach() for index in indices]
    return Case(name, partial(call_function, function=function), inputs, description)


def draw_function_case(info, dtype, generator):
    sample = generator.choice(list(info.sample_inputs("cpu", dtype)))
    function = info.op
    # This wrapper fixes the seed, and so would hide that a case is random.
    if "wrapper_set_seed" in getattr(getattr(function, "__code__", None), "co_names", ()):
        function = getattr(torch.nn.functional, info.name.rpartition(".")[2])
    return make_case(info.full_name, function, (sample.input, *sample.args), sample.kwargs)


def draw_module_case(info, dtype, generator):
    training = "Norm" in info.name and generator.random() < 0.5
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=False, training=training
    )
    sample = generator.choice([x for x in samples if x.forward_input is not None])
    constructor, forward = sample.constructor_input, sample.forward_input
    module = info.module_cls(*constructor.args, **constructor.kwargs).to(dtype).train(training)
    return make_case(info.formatted_name, module, forward.args, forward.kwargs)


def generate_pytorch_cases(seed, pattern=""):
    """Yield cases forever: every function and module in turn, in each type that a CPU supports."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    entries = [
        (draw_function_case, info, dtype)
        for info in op_db
        for dtype in DTYPES
        if info.name.startswith("nn.functional.") and info.supports_dtype(dtype, "cpu")
    ]
    entries += [(draw_module_case, info, dtype) for info in module_db for dtype in DTYPES]
    entries = [x for x in entries if not OUTSIDE_FIELD.search(x[1].name)]
    entries = [x for x in entries if re.search(pattern, f"{x[1].name} {x[2]}")]
    generator = random.Random(seed)
    while entries:
        for draw_case, info, dtype in generator.sample(entries, len(entries)):
            torch.manual_seed(generator.getrandbits(32))
            yield dtype, partial(draw_case, info, dtype, random.Random(generator.random()))


def generate_transformers_cases():
    """Yield the first decoder layer of small random models, on the arguments that it gets."""
    import transformers

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 99}
    grouped = {**sizes, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
    for kind, options in {
        "llama": grouped,
        "gpt2": {**sizes, "bos_token_id": 0, "eos_token_id": 0},
        "qwen2": grouped,
        "gemma": grouped,
    }.items():
        for attention in ("sdpa", "eager"):
            for dtype in DTYPES:
                config = transformers.AutoConfig.for_model(kind, use_cache=False, **options)
                yield dtype, partial(create_layer_case, config, attention, dtype)


def create_layer_case(config, attention, dtype):
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention, dtype=dtype)
    layer, calls = (model.h if hasattr(model, "h") else model.layers)[0], []
    hook = layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model.eval()(torch.randint(config.vocab_size, (2, 12)))
    hook.remove()
    return make_case(f"{type(layer).__name__} {attention}", layer, *calls[0])
