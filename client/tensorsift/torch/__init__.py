"""PyTorch modules whose embedding table lives on the server, and is trained there.

`import tensorsift` does not import this package, or PyTorch.
"""

from tensorsift.torch._modules import Embedding, EmbeddingBag
from tensorsift.torch._optimizers import SGD, Adagrad, Adam
from tensorsift.torch._tensors import as_tensor

__all__ = ["SGD", "Adagrad", "Adam", "Embedding", "EmbeddingBag", "as_tensor"]
