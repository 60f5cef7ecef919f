"""An embedding table on the server: its tensors, and the calls that read and train it.

`NAME` has the rows. `NAME/keys`, if it exists, has the id of each. `NAME/OPTIMISER/...` has an optimiser's
state.
"""

import contextlib
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift._shared.dtypes import Array
from tensorsift.torch._optimizers import Optimizer, all_state_names, state_name

MISSING = np.iinfo(np.int64).max  # What `index_of` gives for an id without a row.


def create(client: ts.Client, name: str, rows: Any, keys: Any | None, overwrite: bool) -> None:
    """Store a table, and delete what belonged to an earlier one of its name, in one call."""
    store = {name: rows} if keys is None else {name: rows, _keys_name(name): keys}
    client.run(store=store, delete=_keys_and_state(client, name) - set(store), overwrite=overwrite)


def _keys_name(table: str) -> str:
    return f"{table}/keys"


def _keys_and_state(client: ts.Client, table: str) -> set[str]:
    """The names of those that are stored."""
    return {handle.name for handle in client.list(f"{table}/")} & {_keys_name(table), *all_state_names(table)}


class Table:
    """The `ids` of its methods are int64: keys, or without those, row numbers. It pickles with its client."""

    def __init__(self, client: ts.Client, name: str) -> None:
        found = client.stat(name)
        if len(found.shape) != 2 or "float" not in found.dtype.name:
            message = (
                f"{name!r} is {found.dtype}{list(found.shape)}, but an embedding table is a float matrix"
            )
            raise ts.InvalidArgument("SHAPE_MISMATCH", message)
        self.client, self.name, self.dtype, self.width = client, name, found.dtype, found.shape[1]
        self.is_keyed = _keys_name(name) in client
        #: The dtype of gradients and state.
        self.wide = np.dtype(np.float64 if self.dtype == np.float64 else np.float32)
        if self.is_keyed and len({*map(int, client.run(ts.size(self.keys, 0), ts.size(self.rows, 0)))}) > 1:
            raise ts.InvalidArgument(
                "SHAPE_MISMATCH", f"'{_keys_name(name)}' must have one id for each row of {name!r}"
            )

    @property
    def rows(self) -> ts.Value:
        return self.client[self.name]

    @property
    def keys(self) -> ts.Value:
        return self.client[_keys_name(self.name)]

    def positions(self, ids: Array) -> ts.Value | Array:
        return ts.index_of(self.keys, ids) if self.is_keyed else ids

    def read(self, ids: Array) -> tuple[Array, Array]:
        """The rows, and whether each id has one. Those that do not get zeros."""
        if not self.is_keyed:
            return self.client.run(ts.gather(self.rows, ids)), np.ones(ids.shape, bool)
        at = ts.index_of(self.keys, ids)
        rows, found = self.client.run(ts.gather(self.rows, at, fill=0), at != MISSING)
        return rows, found

    def add(self, ids: Array, rows: Any, optimizer: Optimizer) -> None:
        """Append the rows of those distinct ids that no other caller has added meanwhile."""
        absent = ts.nonzero(self.positions(ids) == MISSING)[0]
        added = {_keys_name(self.name): ids, self.name: rows}
        for name in self._moments(optimizer).values():
            added[name] = ts.full((len(ids), self.width), 0, self.wide)
        client = self.client
        client.run(
            store={name: ts.concat([client[name], ts.gather(new, absent)]) for name, new in added.items()}
        )

    def prepare(self, optimizer: Optimizer) -> None:
        """Give every row its state. Callers that race may add spare rows of zeros, which do no harm."""
        client, table = self.client, self.client.stat(self.name)
        where: dict[str, Any] = {"sharded": True} if table.device == "shards" else {"device": table.device}
        for name in self._moments(optimizer).values():
            with contextlib.suppress(ts.Conflict):
                if name not in client:
                    client.put(name, ts.full(table.shape, 0, self.wide), overwrite=False, **where)
            if (lacking := int(client.run(ts.size(self.rows, 0) - ts.size(client[name], 0)))) > 0:
                client.put(name, ts.concat([client[name], ts.full((lacking, self.width), 0, self.wide)]))
        if optimizer.moments and (counter := self._counter(optimizer)) not in client:
            with contextlib.suppress(ts.Conflict):
                client.put(counter, np.int64(0), overwrite=False)

    def step(self, ids: Array, gradient: Array, optimizer: Optimizer) -> None:
        """Update the rows of distinct ids, and their state, in one call."""
        client, at, names = self.client, self.positions(ids), self._moments(optimizer)
        count = client[self._counter(optimizer)] + 1
        old = {moment: ts.gather(client[name], at) for moment, name in names.items()}
        change, new = optimizer.step(gradient, old, ts.cast(count, np.float64))
        store = {name: ts.scatter(client[name], at, new[moment]) for moment, name in names.items()}
        if names:
            store[self._counter(optimizer)] = count
        rows = ts.cast(ts.cast(ts.gather(self.rows, at), self.wide) - change, self.dtype)
        client.run(store={self.name: ts.scatter(self.rows, at, rows), **store})

    def delete(self) -> None:
        self.client.run(delete=[self.name, *_keys_and_state(self.client, self.name)])

    def _moments(self, optimizer: Optimizer) -> dict[str, str]:
        return {moment: state_name(self.name, type(optimizer), moment) for moment in optimizer.moments}

    def _counter(self, optimizer: Optimizer) -> str:
        return state_name(self.name, type(optimizer), "step")
