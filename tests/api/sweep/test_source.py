"""The source that a reproducer uses to define the reference and the kernel."""

import numpy as np

from jaxref.api.sweep.source import SourceWriter


def define_again(function):
    writer, namespace = SourceWriter(), {}
    writer.bind_name("copy", function)
    exec("\n".join(writer.imports + writer.definitions), namespace)
    return namespace["copy"], writer.undefined_names


def test_a_lambda_is_copied_with_the_modules_functions_and_constants_that_it_uses():
    offset = 3

    def add_offset(x):
        return np.add(x, offset)

    functions = [lambda x: x, lambda x: 2 * add_offset(x), lambda x: -x]
    assert [define_again(function)[0](4) for function in functions] == [4, 14, -4]


def test_a_library_function_is_imported():
    assert define_again(np.linalg.norm) == (np.linalg.norm, [])
    assert define_again(np.matmul) == (np.matmul, [])


def test_a_value_without_source_is_listed():
    weights = np.ones(3)
    assert define_again(lambda x: x * weights)[1] == ["weights"]
