"""Tensor files: .safetensors, .npy and .npz."""

from tensorsift_server.cli.files.errors import SUFFIXES
from tensorsift_server.cli.files.find import find_tensors, unexpired
from tensorsift_server.cli.files.metadata import Description, Layout
from tensorsift_server.cli.files.read import FileTensor, checksum_of
from tensorsift_server.cli.files.write import Chunk, check_writable, write_tensors

__all__ = [
    "SUFFIXES",
    "Chunk",
    "Description",
    "FileTensor",
    "Layout",
    "check_writable",
    "checksum_of",
    "find_tensors",
    "unexpired",
    "write_tensors",
]
