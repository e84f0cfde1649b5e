"""Reorder tensors with oneDNN, and save its buffers. libdnnl must run in a separate process.

Arguments: the library, and a directory with cases.json and a dense float32 N.dense for each case N.
"""

import ctypes
import json
import sys
from pathlib import Path

TYPES = {
    "f16": 1,
    "bf16": 2,
    "f32": 3,
    "s32": 4,
    "s8": 5,
    "u8": 6,
    "e5m2": 9,
    "e4m3": 10,
    "s4": 11,
    "u4": 12,
}
CPU, IN_ORDER, SOURCE, DESTINATION = 1, 1, 1, 17
Dims = ctypes.c_int64 * 12


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


def main(library, directory):
    dnnl = ctypes.CDLL(library)
    dnnl.dnnl_fmt_tag2str.restype = ctypes.c_char_p
    dnnl.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    tags = {dnnl.dnnl_fmt_tag2str(code).decode(): code for code in range(2, 800)}

    def create_handle(function_name, *arguments):
        handle = ctypes.c_void_p()
        status = getattr(dnnl, f"dnnl_{function_name}")(ctypes.byref(handle), *arguments)
        assert status == 0, (function_name, status)
        return handle

    def create_memory_descriptor(shape, dtype, tag_or_strides):
        common_arguments = len(shape), Dims(*shape), TYPES[dtype]
        if isinstance(tag_or_strides, str):
            return create_handle(
                "memory_desc_create_with_tag", *common_arguments, tags[tag_or_strides]
            )
        return create_handle(
            "memory_desc_create_with_strides",
            *common_arguments,
            tag_or_strides and Dims(*tag_or_strides),
        )

    engine = create_handle("engine_create", CPU, ctypes.c_size_t(0))
    stream = create_handle("stream_create", engine, IN_ORDER)
    for index, (shape, dtype, tag_or_strides) in enumerate(
        json.loads((directory / "cases.json").read_text())
    ):
        dense, reordered = (
            create_memory_descriptor(shape, "f32", None),
            create_memory_descriptor(shape, dtype, tag_or_strides),
        )
        source = ctypes.create_string_buffer((directory / f"{index}.dense").read_bytes())
        result = ctypes.create_string_buffer(dnnl.dnnl_memory_desc_get_size(reordered))
        reorder = create_handle(
            "reorder_primitive_desc_create", dense, engine, reordered, engine, None
        )
        arguments = (Argument * 2)(
            (SOURCE, create_handle("memory_create", dense, engine, source)),
            (DESTINATION, create_handle("memory_create", reordered, engine, result)),
        )
        assert (
            dnnl.dnnl_primitive_execute(
                create_handle("primitive_create", reorder), stream, 2, arguments
            )
            == 0
        )
        assert dnnl.dnnl_stream_wait(stream) == 0
        (directory / f"{index}.bin").write_bytes(result.raw)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
