"""Random groups of queries for a backend's searches, and the results that they should give."""

from typing import NamedTuple

import numpy as np

from tensorsift_kernels.query_groups import Exclusions, QueryGroup
from tests.support import reference
from tests.support.arrays import awkward, coin


class Ranked(NamedTuple):
    """A search's groups, the scores as they boost them, and the rows that they keep."""

    groups: list
    scores: np.ndarray
    kept: np.ndarray

    def best(self, k, largest):
        """The values and indices, padded out to k, with a search's one NaN and one zero."""
        scores = np.where(np.isnan(self.scores), np.nan, self.scores + 0)
        found = reference.topk(scores, k, 1, largest, self.kept)
        paddings = reference.worst(scores.dtype, largest), reference.NO_INDEX
        width = (0, 0), (0, k - found[0].shape[1])
        return [np.pad(x, width, constant_values=padding) for x, padding in zip(found, paddings, strict=True)]


def plain(scores):
    return Ranked([QueryGroup(len(scores))], scores, np.ones(scores.shape, bool))


def random_groups(device, rng, scores, largest, scales=(1, 1, 0.3, 7, 1e-30, 1e30)):
    """Each may have a mask, exclusions of its best rows, a scale and a bias, some longer than the table."""
    (q, n), scores, kept, groups = scores.shape, scores.copy(), np.ones(scores.shape, bool), []
    always_masked = rng.random() < 0.5
    for own in np.split(np.arange(q), np.unique(rng.integers(1, q, rng.integers(4))) if q > 1 else []):
        size, length = len(own), n + rng.choice([0, 5])
        group = QueryGroup(size, scale=scores.dtype.type(rng.choice(scales)).item())
        if always_masked or rng.random() < 0.5:
            density = rng.choice([0.001, 0.1, 0.5, 0.9])
            mask = np.broadcast_to(coin(rng, (rng.choice([1, size]), length), density), (size, length))
            group, kept[own] = group._replace(mask=device.put(mask, 1), density=density), mask[:, :n]
        with np.errstate(all="ignore"):
            scores[own] *= group.scale
            if rng.random() < 0.5:
                spread = np.abs(np.nan_to_num(scores[own[0]], posinf=0, neginf=0)).mean()
                bias = (rng.normal(size=length) * spread).astype(scores.dtype)
                bias[rng.integers(n, size=8)] = awkward(rng, scores.dtype, 8)
                group = group._replace(bias=device.put(bias, 1), bias_sign=int(rng.choice([1, -1])))
                scores[own] += group.bias_sign * bias[:n]
        if rng.random() < 0.5:
            queries = rng.integers(size, size=3 * size)
            order = np.argsort(-scores[own] if largest else scores[own], 1)
            rows = order[queries, rng.integers(min(n, 5), size=3 * size)]
            group, kept[own[queries], rows] = (
                group._replace(excluded=Exclusions.of(queries, rows, size)),
                False,
            )
        groups.append(group)
    return Ranked(groups, scores, kept)
