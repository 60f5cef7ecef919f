"""`Embedding` and `EmbeddingBag`."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import tensorsift as ts
from tensorsift._arguments import bad_argument, check_integer
from tensorsift._shared.dtypes import DTYPE_OF, code_of
from tensorsift.torch._gradients import Gradients
from tensorsift.torch._optimizers import Optimizer
from tensorsift.torch._table import MISSING, Table, create
from tensorsift.torch._tensors import as_ids, as_tensor


class _TableModule(torch.nn.Module):
    def __init__(
        self,
        client: ts.Client,
        name: str,
        num_embeddings: int | None = None,
        embedding_dim: int | None = None,
        *,
        optimizer: Optimizer | None,
        keyed: bool | None = None,
        padding_idx: int | None = None,
        dtype: torch.dtype | None = None,
        init: Callable[[Tensor], object] = torch.nn.init.normal_,
    ) -> None:
        """Use the stored table `name`, which is created unless it exists. What is given of it must match.

        Args:
            optimizer: What each backward pass applies to the rows that it reaches, or None to freeze them.
            keyed: Take any 64-bit ids, in place of `num_embeddings` row numbers. While the module trains, an
                id gets a row on first use. Otherwise an id without one counts as padding.
            padding_idx: An id that is not trained. Its row starts as zeros, and bags skip it.
            init: Fills a tensor of new rows, as the functions of `torch.nn.init` do.
        """
        super().__init__()
        _check_optimizer(optimizer)
        if dtype is not None and not dtype.is_floating_point:
            raise bad_argument("dtype", dtype, "a float dtype")
        if keyed and num_embeddings is not None:
            raise bad_argument("num_embeddings", num_embeddings, "None for a keyed table, which grows")
        self.init, self._gradients = init, Gradients()
        if embedding_dim is not None and (keyed or num_embeddings is not None) and name not in client:
            shape = _extent("num_embeddings", num_embeddings or 0), _extent("embedding_dim", embedding_dim)
            init(rows := torch.empty(shape, dtype=dtype))
            if padding_idx is not None and not keyed:
                rows[_padding_row(padding_idx, len(rows))] = 0
            with contextlib.suppress(ts.Conflict):  # Another process was first.
                create(client, name, rows, np.empty(0, np.int64) if keyed else None, overwrite=False)
        self._table = table = Table(client, name)
        for label, wanted, found in [
            ("keyed", keyed if num_embeddings is None else False, table.is_keyed),
            ("num_embeddings", num_embeddings, self.num_embeddings),
            ("embedding_dim", embedding_dim, table.width),
            ("dtype", dtype and DTYPE_OF[code_of(dtype)], table.dtype),
        ]:
            if wanted is not None and wanted != found:
                raise ts.InvalidArgument(
                    "BAD_ARGUMENT", f"{label} is {wanted}, but for {name!r} it is {found}"
                )
        if padding_idx is not None:
            padding_idx = (
                _as_key(padding_idx) if table.is_keyed else _padding_row(padding_idx, self.num_embeddings)
            )
        self.padding_idx, self.optimizer = padding_idx, optimizer

    @classmethod
    def from_pretrained(
        cls,
        client: ts.Client,
        name: str,
        embeddings: Tensor,
        *,
        keys: Tensor | None = None,
        optimizer: Optimizer | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> Self:
        """Store these rows as the table `name`, keyed if each has an id in `keys`.

        `options` are those of the class. With `overwrite`, it replaces a table of that name, and deletes that
        table's optimiser state.
        """
        if embeddings.ndim != 2 or not embeddings.is_floating_point():
            raise bad_argument("embeddings", f"{embeddings.dtype}{list(embeddings.shape)}", "a float matrix")
        if keys is not None:
            keys = as_ids("keys", keys)
            if keys.shape != embeddings.shape[:1] or len(keys.unique()) < len(keys):
                raise ts.InvalidArgument("BAD_ARGUMENT", "keys must have one distinct id for each row")
        elif (padding_idx := options.get("padding_idx")) is not None:
            _padding_row(padding_idx, len(embeddings))
        _check_optimizer(optimizer)
        create(client, name, embeddings.detach().cpu(), keys, overwrite)
        return cls(client, name, optimizer=optimizer, **options)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        _check_optimizer(optimizer)
        if optimizer:
            self._table.prepare(optimizer)
        self._optimizer = optimizer

    @property
    def keyed(self) -> bool:
        return self._table.is_keyed

    @property
    def embedding_dim(self) -> int:
        return self._table.width

    @property
    def num_embeddings(self) -> int:
        """The rows that the table has now."""
        return self._table.client.stat(self._table.name).shape[0]

    def download(self) -> tuple[Tensor, Tensor]:
        """A copy of the table, from one snapshot: every id, and the rows."""
        table = self._table
        ids, rows = table.client.run(
            table.keys if self.keyed else ts.arange(ts.size(table.rows, 0)), table.rows
        )
        return as_tensor(ids), as_tensor(rows)

    def delete(self) -> None:
        """Delete the table from the server, with its keys and optimiser state."""
        self._table.delete()

    def extra_repr(self) -> str:
        return f"{self._table.name!r}, embedding_dim={self.embedding_dim}, optimizer={self.optimizer}"

    def _ids(self, input: Tensor) -> Tensor:
        ids = as_ids("input", input)
        if not self.keyed and ids.numel() and (lowest := int(ids.min())) < 0:  # `gather` would wrap it.
            raise ts.InvalidArgument("INDEX_OUT_OF_BOUNDS", f"input has the negative index {lowest}")
        return ids

    @property
    def _needs_gradient(self) -> bool:
        return self.optimizer is not None and torch.is_grad_enabled()

    @property
    def _adds_rows(self) -> bool:
        return self.keyed and self.training and self.optimizer is not None

    def _fetch(self, ids: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The distinct rows, where each id is among them, and whether each id counts as padding.

        The rows are at least float32, so that gradients are summed in that.
        """
        distinct, inverse = ids.unique(return_inverse=True)
        table, wanted = self._table, distinct.numpy()
        is_padding = wanted == self.padding_idx
        values, found = table.read(wanted)
        if self._adds_rows and self.optimizer and (new := ~found & ~is_padding).any():
            self.init(initial := as_tensor(np.empty((int(new.sum()), table.width), table.dtype)))
            table.add(wanted[new], initial, self.optimizer)
            values[new], found[new] = table.read(wanted[new])
        rows, is_padding = (
            as_tensor(values.astype(table.wide, copy=False)),
            torch.from_numpy(is_padding | ~found),
        )
        if self._needs_gradient:
            trained = ~is_padding
            rows = rows.index_put(
                (trained,), self._gradients.track(distinct[trained], rows[trained], self._step)
            )
        return rows.to(device), inverse.to(device), is_padding[inverse].to(device)

    def _step(self, ids: Tensor, gradient: Tensor) -> None:
        if len(bad := ids[~gradient.isfinite().all(1)]):
            message = f"the gradient of id {int(bad[0])} is not finite, so {self._table.name!r} is unchanged"
            raise ts.InvalidArgument("NOT_FINITE", message)
        if self.optimizer:
            self._table.step(ids.numpy(), gradient.numpy(), self.optimizer)

    def _rounded(self, wide: Tensor) -> Tensor:
        return wide.to(getattr(torch, self._table.dtype.name))


class Embedding(_TableModule):
    """As `torch.nn.Embedding`, with its table on the server. It has no parameters: `backward` trains it."""

    def forward(self, input: Tensor) -> Tensor:
        rows, at, _ = self._fetch(self._ids(input), input.device)
        return self._rounded(functional.embedding(at, rows))


class EmbeddingBag(_TableModule):
    """As `torch.nn.EmbeddingBag`, with its table on the server. Otherwise it is like `Embedding`."""

    def __init__(
        self,
        *table: Any,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise bad_argument("mode", mode, '"sum", "mean" or "max"')
        super().__init__(*table, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """The server pools the bags, unless there is a gradient to compute or a row to add."""
        ids, starts, weights = self._bags(self._ids(input), offsets, per_sample_weights)
        weights_train = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        if not (self._needs_gradient or self._adds_rows or weights_train):
            return self._pool_on_server(ids, starts, weights).to(input.device)
        rows, at, is_padding = self._fetch(ids, input.device)
        pooled = functional.embedding_bag(
            at.masked_fill(is_padding, len(rows)),
            functional.pad(rows, (0, 0, 0, 1)),
            starts.to(input.device),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
            padding_idx=len(rows),
        )
        return self._rounded(pooled)

    def _bags(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids and weights as vectors, and where each bag starts."""
        if weights is not None and (self.mode != "sum" or weights.shape != ids.shape):
            raise ts.InvalidArgument(
                "BAD_ARGUMENT", 'per_sample_weights needs mode="sum" and the shape of input'
            )
        if ids.ndim != (2 if offsets is None else 1):
            raise ts.InvalidArgument(
                "SHAPE_MISMATCH", "input must be a matrix of bags, or a vector with offsets"
            )
        starts, end = torch.arange(len(ids)) * ids.shape[-1], ids.numel()
        if offsets is not None:
            starts = as_ids("offsets", offsets)
            is_list = starts.ndim == 1 and len(starts) >= self.include_last_offset
            if not is_list or starts[:1].any() or (starts.diff(append=torch.tensor([end])) < 0).any():
                raise ts.InvalidArgument(
                    "BAD_OFFSETS", "offsets must start at 0, never fall and stay within input"
                )
            if self.include_last_offset:
                starts, end = starts[:-1], int(starts[-1])
        end = end if len(starts) else 0
        return (
            ids.reshape(-1)[:end],
            starts,
            None if weights is None else self._rounded(weights.reshape(-1)[:end]),
        )

    def _pool_on_server(self, ids: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
        table, padding = self._table, self.padding_idx
        at = table.positions(ids.numpy())
        if self.keyed:
            at, padding = at if padding is None else ts.where(ids == padding, MISSING, at), MISSING
        weights = None if weights is None else weights.detach().cpu()
        pooled = ts.embedding_bag(
            table.rows, at, starts, mode=self.mode, weights=weights, padding_idx=padding
        )
        return as_tensor(table.client.run(pooled))


def _extent(label: str, number: int) -> int:
    if (extent := check_integer(label, number)) < 0:
        raise bad_argument(label, number, "an integer that is not negative")
    return extent


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise bad_argument("optimizer", optimizer, "the SGD, Adagrad or Adam of tensorsift.torch, or None")


def _padding_row(index: int, rows: int) -> int:
    if not -rows <= (index := check_integer("padding_idx", index)) < rows:
        raise bad_argument("padding_idx", index, f"one of the table's {rows} rows")
    return index % rows


def _as_key(number: int) -> int:
    """An int64, or the one that has the bits of a uint64."""
    return check_integer("padding_idx", number - (1 << 64) if 1 << 63 <= number < 1 << 64 else number)
