"""From a `Result` to a reply's bytes."""

import ctypes
from typing import Any

import numpy as np

from tensorsift.v1 import service_pb2, tensor_pb2
from tensorsift_kernels.view import Kind, View
from tensorsift_server.execute.call import Result
from tensorsift_server.ops.core.elements import CODE, array_of


def whole_reply(result: Result, response: Any, readable: bool) -> bytes:
    """`response`, which is a `RunResponse` or an `ApplyResponse`, with the outputs inline."""
    for output in result.outputs:
        assert isinstance(output, View)
        tensor = response.outputs.add(dtype=CODE[output.element], shape=output.shape)
        if readable:
            _fill_readable(tensor, output)
        else:
            tensor.data = ctypes.string_at(output.address, output.nbytes)
    reply: bytes = response.SerializeToString()
    return reply


def stream_header(result: Result) -> bytes:
    for output in result.outputs:
        result.response.outputs.add(dtype=CODE[output.element], shape=output.shape)
    return service_pb2.RunStreamResponse(header=result.response).SerializeToString()


def _fill_readable(tensor: tensor_pb2.Tensor, output: View) -> None:
    numbers, element = array_of(output).reshape(-1), output.element
    if element.is_float:
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            tensor.floats.extend(numbers.astype(np.float64).tolist())
    elif element.kind is Kind.BOOL:
        tensor.bools.extend((numbers.view(np.uint8) != 0).tolist())
    else:
        (tensor.uints if element == (Kind.UINT, 8) else tensor.ints).extend(numbers.tolist())
