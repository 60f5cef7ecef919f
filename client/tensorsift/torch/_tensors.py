"""Conversions between PyTorch's tensors and the SDK's arrays."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensorsift._arguments import bad_argument
from tensorsift._shared.dtypes import Array


def as_tensor(array: Array) -> torch.Tensor:
    """A result as a tensor that shares its memory. Unlike `torch.from_numpy`, it takes bfloat16."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_ids(label: str, ids: Any) -> torch.Tensor:
    """Integers as int64 on the CPU. A uint64 keeps its bits."""
    if not isinstance(ids, torch.Tensor):
        raise bad_argument(label, ids, "a tensor of integers")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise bad_argument(f"the dtype of {label}", ids.dtype, "an integer dtype")
    return ids.cpu().to(torch.int64)
