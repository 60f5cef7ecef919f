"""Wrappers that run NumPy, PyTorch and ONNX Runtime at their fastest: on every core, reusing outputs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import DTypeLike
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph, NotImplemented

from benchmarks.data import BFLOAT16
from tensorsift._shared.dtypes import Array
from tensorsift.torch import as_tensor
from tensorsift_kernels.scheduling import usable_cores

torch.set_num_threads(usable_cores())
warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")


def reusing(op: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    """A function that calls `op` and reuses its first output. `op` takes `out=`, as in NumPy and PyTorch."""
    kept: dict[str, Any] = {}

    def run() -> Any:
        kept["out"] = op(*args, **options, **kept)
        return kept["out"]

    return run


def torch_op(op: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    return reusing(op, *(as_tensor(arg) if isinstance(arg, np.ndarray) else arg for arg in args), **options)


def onnx_op(
    op: str, inputs: Sequence[Array], outputs: Sequence[DTypeLike], **attributes: Any
) -> Callable[[], Any] | None:
    """A function that runs `op` as a model of one node, or None if ONNX Runtime lacks it for these dtypes.

    The session's own allocator reuses the outputs' memory.
    """
    feed = {f"input{number}": array for number, array in enumerate(inputs)}
    results = {f"output{number}": np.dtype(dtype) for number, dtype in enumerate(outputs)}
    if BFLOAT16 in (*results.values(), *(array.dtype for array in inputs)):
        return None

    def value_info(name: str, dtype: np.dtype, shape: Any = None) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        [helper.make_node(op, list(feed), list(results), **attributes)],
        op,
        [value_info(name, array.dtype, array.shape) for name, array in feed.items()],
        [value_info(name, dtype) for name, dtype in results.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except (NotImplemented, InvalidGraph):
        return None
    return functools.partial(session.run, None, feed)
