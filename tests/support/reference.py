"""Slow, plain NumPy versions of the ops, with the SDK's signatures. They assume valid input."""

import math
from fractions import Fraction

import numpy as np

from tests.support.arrays import FLOATS, bits

NO_INDEX = np.iinfo(np.int64).max


def truth(mask):
    return np.asarray(mask).view(np.uint8) != 0


def numbers(x):
    """`x` in a dtype that NumPy can compare, with every value exact."""
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) if x.dtype in FLOATS else truth(x) if x.dtype == bool else x


def _moved(function, *arrays):
    """Apply a function that only moves elements, keeping their bits."""
    return np.asarray(function(*map(bits, arrays))).view(arrays[0].dtype)


def cond_take(x, mask, index_dtype="int64"):
    return _moved(lambda b: b[truth(mask)], x), np.flatnonzero(truth(mask)).astype(index_dtype)


def nonzero(x, tolerance=0.0, index_dtype="int64"):
    kept = numbers(x) != 0
    if x.dtype in FLOATS:
        kept = kept & ~(np.abs(numbers(x)) < tolerance)
    return np.argwhere(kept).T.astype(index_dtype)


def where(condition, x, y):
    return _moved(lambda a, b: np.where(truth(condition), a, b), x, y)


def where_grad(condition, grad, x_shape, y_shape):
    def side(mask, shape):
        chosen = where(mask, grad, np.zeros((), grad.dtype))
        if chosen.size == math.prod(shape):
            return chosen.reshape(shape)
        padded = (1,) * (grad.ndim - len(shape)) + tuple(shape)
        axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
        with np.errstate(all="ignore"):
            return np.asarray(numbers(chosen).sum(axes)).astype(grad.dtype).reshape(shape)

    return side(truth(condition), x_shape), side(~truth(condition), y_shape)


def gather(x, indices, axis=0, fill=None):
    if fill is not None:
        n, shape = x.shape[axis], list(x.shape)
        shape[axis] = 1
        x = _moved(lambda *parts: np.concatenate(parts, axis), x, np.full(shape, fill, x.dtype))
        inside = (indices >= -n) & (indices < n)
        indices = np.where(inside, indices.astype(np.int64) % max(n, 1), n)
    return _moved(lambda b: b.take(indices.astype(np.int64), axis), x)


def gather_nd(x, indices, batch_dims=0):
    depth = indices.shape[-1]
    out = np.empty(indices.shape[:-1] + x.shape[batch_dims + depth :], x.dtype)
    for at in np.ndindex(indices.shape[:-1]):
        bits(out)[at] = bits(x)[at[:batch_dims] + tuple(map(int, indices[at]))]
    return out


def gather_elements(x, indices, axis=0):
    at = list(np.indices(indices.shape, sparse=True))
    at[axis] = indices.astype(np.int64)
    return _moved(lambda b: b[tuple(at)], x)


def topk(x, k, axis=-1, largest=True, mask=None, exclude=None, index_dtype="int64"):
    if exclude is not None:
        mask = np.array(np.broadcast_to(True if mask is None else truth(mask), x.shape))
        for point in exclude.reshape(len(exclude), x.ndim).tolist():
            if NO_INDEX not in point:
                mask[tuple(point)] = False
    # np.unique sorts every NaN last, as one value, and holds the zeros equal.
    rank = np.unique(numbers(x), return_inverse=True)[1].reshape(x.shape)
    rank = -rank if largest else rank
    if mask is not None:
        mask = np.broadcast_to(truth(mask), x.shape)
        rank = np.where(mask, rank, NO_INDEX)
        k = min(k, int(mask.sum(axis).max(initial=0)))
    indices = np.argsort(rank, axis, kind="stable").take(np.arange(k), axis)
    values = gather_elements(x, indices, axis)
    if mask is not None:
        real = np.take_along_axis(mask, indices, axis)
        values = where(real, values, worst(x.dtype, largest))
        indices = np.where(real, indices, np.iinfo(index_dtype).max)
    return values, indices.astype(index_dtype)


def worst(dtype, largest):
    if dtype.kind == "b":
        return np.array(not largest)
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(low if largest else high, dtype)


def _scatter_flat(x, positions, updates, reduce):
    """Apply updates one at a time, at positions in the flattened `x`."""
    out, positions = np.array(x, order="C").reshape(-1), np.ravel(positions)
    updates = np.ravel(updates)
    if reduce == "add" and x.dtype != bool:
        wide = np.float32 if x.dtype in FLOATS[:2] else x.dtype
        with np.errstate(all="ignore"):
            totals = out.astype(wide)
            np.add.at(totals, positions, updates.astype(wide))
            out[positions] = totals[positions].astype(x.dtype)
    elif reduce and x.dtype == bool:
        current = truth(out)
        (np.logical_and if reduce == "min" else np.logical_or).at(current, positions, truth(updates))
        out[positions] = current[positions]
    else:
        current, incoming = numbers(out).tolist(), numbers(updates).tolist()
        for i, at in enumerate(positions.tolist()):
            old, new = current[at], incoming[i]
            if not reduce or (old == old and (new != new or (new < old if reduce == "min" else new > old))):
                current[at], bits(out)[at] = new, bits(updates)[i]
    return out.reshape(x.shape)


def _scatter_like(gatherer):
    def scatter(x, indices, updates, *axis, reduce=None, **named_axis):
        positions = gatherer(np.arange(x.size).reshape(x.shape), indices, *axis, **named_axis)
        return _scatter_flat(x, positions, np.broadcast_to(updates, positions.shape), reduce)

    return scatter


scatter, scatter_nd, scatter_elements = map(_scatter_like, (gather, gather_nd, gather_elements))


def embedding_bag(table, indices, offsets, mode="sum", weights=None, padding_idx=None):
    pooled = np.array([index != padding_idx for index in indices.tolist()], bool)
    if (indices[pooled] < 0).any():
        raise IndexError("a bag has a negative index")
    rows = numbers(gather(table, indices[pooled]))
    if weights is not None:
        rows = rows * numbers(weights)[pooled, None]
    out = np.zeros((len(offsets), table.shape[1]))
    edges = [pooled[:edge].sum() for edge in [*map(int, offsets), len(indices)]]
    with np.errstate(all="ignore"):
        for bag in range(len(offsets)):
            if edges[bag] < edges[bag + 1]:
                out[bag] = getattr(np, mode)(rows[edges[bag] : edges[bag + 1]], axis=0)
        return out.astype(table.dtype)


def score(table, queries, metric="dot"):
    """Scores computed in x86's long double, where no square of a float64 overflows."""
    dtype = np.float64 if table.dtype == np.float64 else np.float32
    rows, query_rows = (
        numbers(table).astype(np.longdouble),
        numbers(queries)[..., None, :].astype(np.longdouble),
    )
    with np.errstate(all="ignore"):
        scores = ((rows - query_rows) ** 2 if metric == "l2" else rows * query_rows).sum(-1)
        if metric == "cosine":
            lengths = np.sqrt((rows * rows).sum(-1)) * np.sqrt((query_rows * query_rows).sum(-1))
            scores = np.where(lengths == 0, 0, scores / lengths)
        return np.where(np.isfinite(rows).all(-1), scores, np.inf if metric == "l2" else -np.inf).astype(
            dtype
        )


def isclose(x, y, tolerance):
    exact = np.float64 if x.dtype in FLOATS else object
    a, b = numbers(x).astype(exact), numbers(y).astype(exact)
    with np.errstate(all="ignore"):
        return np.asarray((a == b) | (abs(a - b) < tolerance), bool)


def cast(x, dtype):
    dtype, values = np.dtype(dtype), numbers(x)
    if dtype == x.dtype:
        return x
    if dtype.kind == "b":
        return np.asarray(values != 0)
    with np.errstate(all="ignore"):
        if dtype == FLOATS[1]:  # ml_dtypes rounds twice, through float32.
            values = np.array([_eight_bits(v) for v in values.ravel().tolist()], float).reshape(x.shape)
        if dtype in FLOATS and x.dtype in FLOATS:
            values = np.where(
                np.isnan(values), np.where(bits(x) >> 8 * x.itemsize - 1, -np.nan, np.nan), values
            )
        return np.asarray(values).astype(dtype)


def _eight_bits(value):
    """The nearest number with bfloat16's precision."""
    if not math.isfinite(value) or value == 0 or abs(value) > 1e39:
        return value
    unit = Fraction(2) ** max(math.frexp(value)[1] - 8, -133)
    return math.copysign(round(Fraction(value) / unit) * unit, value)


def index_of(keys, wanted):
    def rows(x):
        return (
            map(tuple, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).tolist())
            if keys.ndim == 2
            else x.ravel().tolist()
        )

    firsts = {key: row for row, key in reversed(list(enumerate(rows(keys))))}
    shape = wanted.shape[: wanted.ndim - keys.ndim + 1]
    return np.array([firsts.get(key, NO_INDEX) for key in rows(wanted)], np.int64).reshape(shape)


def isin(x, values):
    members = set(numbers(values).ravel().tolist())
    found = [item == item and item in members for item in numbers(x).ravel().tolist()]
    return np.array(found, bool).reshape(x.shape)


def gather_ragged(values, starts, lengths):
    starts, lengths = starts.tolist(), lengths.tolist()
    rows = [
        row for start, length in zip(starts, lengths, strict=True) for row in range(start, start + length)
    ]
    return gather(values, np.array(rows, int)), np.cumsum([0, *lengths])[:-1]
