"""A search by a shadow gives the bits of the float scan."""

import ctypes

import numpy as np
import pytest

from tensorsift_kernels.backend import Metric
from tensorsift_kernels.counters import OPTIMISATIONS
from tensorsift_kernels.cpu.ops.shadow import bound, search
from tensorsift_kernels.cpu.ops.shadow.cost import Estimate
from tensorsift_kernels.cpu.ops.shadow.scan import CHUNK_BLOCKS
from tensorsift_kernels.launch import Cancelled
from tensorsift_kernels.query_groups import QueryGroup
from tensorsift_kernels.shadow import BLOCK_ROWS, MAX_WIDTH, Shadow, shape_for
from tests.kernels import emulated_vnni
from tests.support.arrays import FLOATS, assert_same, awkward, coin, moderate, normal
from tests.support.kernel_checks import EveryChance, score
from tests.support.searches import plain, random_groups

each_metric = pytest.mark.parametrize("metric", Metric, ids=lambda metric: metric.name.lower())
N = CHUNK_BLOCKS * BLOCK_ROWS + 203  # A whole chunk, which is read in streams, and a partial block.
TOP = 127 - 2.0**-12  # A row whose largest item this is has a scale of 1, and the item has almost no error.


@pytest.fixture(autouse=True)
def shadow_kernels(device, pytestconfig, monkeypatch):
    if device.backend.name != "cpu":
        pytest.skip("only the CPU has shadows")
    if pytestconfig.getoption("emulate_vnni"):
        for declared, function in emulated_vnni.load().items():
            monkeypatch.setitem(device.backend._loaded, (declared, ()), function)


@pytest.fixture
def never_gives_up(monkeypatch):
    monkeypatch.setattr(search, "estimate", lambda *_: Estimate(0, 1 << 60))


class Shadowed:
    """A table on the device, with its shadow."""

    def __init__(self, device, table, centre=None):
        if centre is None:
            centre = np.nan_to_num(np.median(table[::40].astype("f8"), 0)).clip(-1e9, 1e9)
        self.device, self.table, self.view = device, table, device.put(table, 1)
        self.blocks = device.out(np.int32, shape_for(*table.shape))
        self.shadow = Shadow(lambda: self.blocks, device.put(centre))
        device.backend.encode_shadow(device.launch, self.view, range(len(table)), self.shadow)

    def update(self, rows, values):
        self.table[rows] = values
        self.device.backend.upload(self.table.view(np.uint8).ravel(), self.view)
        self.device.backend.encode_shadow(self.device.launch, self.view, self.device.put(rows), self.shadow)

    def search(self, queries, metric, k, groups=None, skipped=None):
        """The values and indices, or None if it gives up."""
        device, groups = self.device, groups or [QueryGroup(len(queries))]
        outputs = [device.out(dtype, (len(queries), k), 1) for dtype in ("f4", "i8")]
        operands = self.view, device.put(queries, 1), metric, metric is not Metric.L2, *outputs, groups
        is_done = device.backend.search_shadow(device.launch, self.shadow, *operands, skipped)
        return list(map(device.get, outputs)) if is_done else None

    def check(self, queries, metric, k, rng=None):
        """With `rng`, the queries are in random groups."""
        scores, largest = score(self.device, self.table, queries, metric), metric is not Metric.L2
        ranked = random_groups(self.device, rng, scores, largest) if rng else plain(scores)
        for got, want in zip(
            self.search(queries, metric, k, ranked.groups), ranked.best(k, largest), strict=True
        ):
            assert_same(got, want)


def with_nonfinite(rng, x):
    x[rng.integers(len(x), size=len(x) // 3), rng.integers(x.shape[1], size=len(x) // 3)] = np.nan
    x[rng.integers(len(x), size=50), 0] = [np.inf, -np.inf] * 25
    return x


#: Each makes rows from normal ones.
DATA = {
    "normal": lambda rng, x: x,
    "ties": lambda rng, x: np.rint(x),
    "near ties": lambda rng, x: x[0] * (1 + 2e-7 * x),
    "duplicates": lambda rng, x: x[rng.integers(20, size=len(x))],
    "offset": lambda rng, x: x + 1000,
    "far offset": lambda rng, x: np.rint(x) / 64 + 50_000 * x[0],
    "clusters": lambda rng, x: x / 100 + 30 * x[rng.integers(5, size=len(x))],
    "outlier dimension": lambda rng, x: x * np.where(np.arange(x.shape[1]), 1, 300),
    "sparse": lambda rng, x: np.maximum(x - 1.5, 0),
    "extreme norms": lambda rng, x: x * 10.0 ** rng.integers(-46, 38, (len(x), 1)),
    "norms near the limits": lambda rng, x: (
        x * 10.0 ** (rng.choice([-12.5, 11.5]) + rng.normal(size=(len(x), 1)))
    ),
    "not finite": with_nonfinite,
    "any bits": lambda rng, x: awkward(rng, np.float32, x.shape),
    "sorted": lambda rng, x: x / 10 + np.linspace(-9, 9, len(x))[:, None],
}


def queries_for(rng, rows):
    """Some of the rows, some near them, and some that are unlike them."""
    with np.errstate(all="ignore"):
        wide = rows.astype("f8")
        wide[1] *= 1 + 1e-3 * rng.normal(size=wide[1].shape)
        is_tame = np.abs(np.log10(np.linalg.norm(wide, axis=1, keepdims=True))) < 11
    queries = np.where(is_tame, wide, rng.normal(size=rows.shape))
    queries[2], queries[3] = 1, rng.normal(size=rows.shape[1])
    return queries.astype("f4")


@pytest.mark.usefixtures("never_gives_up")
@pytest.mark.parametrize("kind", DATA)
def test_the_bits_of_the_float_scan_before_and_after_updates(device, rng, kind):
    for dtype in *FLOATS[:3], FLOATS[2]:
        with np.errstate(all="ignore"):
            rows = DATA[kind](rng, rng.normal(size=(N + 305, rng.choice([1, 2, 7, 16, 21, 50])))).astype(
                dtype
            )
            table, queries = Shadowed(device, rows[:N].copy()), queries_for(rng, rows[-5:])
        for metric in Metric:
            table.check(queries, metric, int(rng.choice([1, 10, 70])))
        table.update(rng.choice(N, 300, replace=False), rows[N:-5])
        for metric in Metric:
            table.check(queries, metric, 10, rng)


@pytest.mark.usefixtures("never_gives_up")
@each_metric
def test_every_width_batch_and_k(device, rng, metric):
    sizes = [(40, d, 2, 3) for d in range(1, 35)]
    sizes += [(1, 5, 1, 1), (300, 9, 2, 300), (N, 4, 33, 5), (200, 20, 131, 4), (70, 3000, 50, 2)]
    for n, d, q, k in sizes:
        table, queries = normal(rng, FLOATS[d % 3], n, d, q)
        Shadowed(device, table).check(queries, metric, k, rng if n > 40 else None)


@pytest.mark.usefixtures("never_gives_up")
@pytest.mark.parametrize("d", [16, MAX_WIDTH])
def test_the_largest_codes_do_not_overflow(device, rng, d):
    signs = np.where(rng.random((100, 1)) < 0.5, 1, -1) * np.where(rng.random((100, d)) < 0.999, 1, -1)
    table = Shadowed(device, (signs * rng.uniform(1, 2, (100, 1))).astype("f4"), np.zeros(d))
    patterns = [np.ones(16), np.arange(16) == 0, np.arange(16) < 2, np.where(np.arange(16) < 8, 1, -0.1)]
    queries = np.tile(np.float32(patterns), d // 16)
    table.check(np.concatenate([queries, -queries]), Metric.DOT, 1)


def tight_case(rng, term):
    """Rows that nearly tie, and a query, whose bounds are tight by this term alone."""
    rows, query = np.zeros((N, 16)), np.zeros((1, 16), "f4")
    if term == 1:  # The rows' residuals are along the query.
        rows[:, 0], rows[:, 1], query[0, 0] = rng.uniform(100.4, 100.5, N), TOP, 1
    else:  # The query's residual is along the rows.
        rows[:, 1], query[0, :2] = -TOP * (1 + rng.integers(8, size=N) / 128), (1, -1 / 260)
    return rows[(rows @ query[0]).argsort()].astype("f4"), query


@pytest.mark.usefixtures("never_gives_up")
@pytest.mark.parametrize("term", [1, 2], ids=["the row's residual", "the query's residual"])
def test_a_bound_that_is_a_tenth_weaker_gives_wrong_results(device, rng, monkeypatch, term):
    rows, query = tight_case(rng, term)
    table, (begin, *others) = (
        Shadowed(device, rows, np.zeros(16)),
        search._load(device.backend, device.launch, device.put(rows)),
    )
    table.check(query, Metric.DOT, 3)

    def begin_weaker(items, factors, *arguments):
        is_bounded = begin(items, factors, *arguments)
        (ctypes.c_float * bound.FACTOR_WORDS).from_address(factors.address)[term] *= 0.9
        return is_bounded

    monkeypatch.setattr(search, "_load", lambda *_: [begin_weaker, *others])
    with pytest.raises(AssertionError):
        table.check(query, Metric.DOT, 3)


@each_metric
@pytest.mark.parametrize("order", ["random", "rising"])
def test_few_rows_are_scored(device, rng, metric, order):
    """Rows that are not finite, or that a boost puts in rising order, do not defeat the bound."""
    n = 200_000
    rows = rng.standard_normal((n + 1, 32), np.float32) + 5
    rows[:-1:3] = np.nan
    bias = np.linspace(0, 1e4 if order == "rising" else 0, n, dtype="f4")
    groups = [QueryGroup(1, bias=device.put(bias), bias_sign=-1 if metric is Metric.L2 else 1)]
    before = OPTIMISATIONS["cpu.shadow.scored_rows"]
    assert Shadowed(device, rows[:-1], np.full(32, 5.0)).search(rows[-1:], metric, 10, groups)
    assert 10 <= OPTIMISATIONS["cpu.shadow.scored_rows"] - before < n // 100


def test_it_gives_up_where_the_bound_is_useless(device, rng):
    table, queries = normal(rng, np.float32, 20_000, 32, 1)
    shadowed = Shadowed(device, table)
    assert shadowed.search(queries, Metric.DOT, 10)
    assert shadowed.search(queries * 0, Metric.L2, 10)
    for scale in 0, 1e-20, 1e20:
        assert not shadowed.search(queries * scale, Metric.DOT, 10)
    shadowed.update(np.arange(0, len(table), 2), 5 * queries)
    assert not shadowed.search(queries, Metric.DOT, 10)


@pytest.mark.usefixtures("never_gives_up")
def test_rows_that_change_during_a_pause_are_left_out(device, rng):
    """A row that changed after it was read may appear, as it was."""
    table, queries = moderate(rng, np.float32, (10 * N, 8)), np.abs(moderate(rng, np.float32, (40, 8))) + 1
    shadowed, ranked, changed = Shadowed(device, table), plain(queries @ table.T), np.zeros(len(table), bool)

    def change():
        device.launch.slice_over.value = 0
        changed[rows := np.unique(rng.integers(len(table), size=500))] = True
        shadowed.update(rows, 1000)
        device.launch.slice_over.value = 1

    worker = EveryChance(device, change)
    values, indices = shadowed.search(queries[:9], Metric.DOT, 30, skipped=lambda: np.flatnonzero(changed))
    assert worker.pauses > (device.backend.threads > 2)
    ranked = ranked._replace(scores=ranked.scores[:9], kept=np.tile(~changed, (9, 1)))
    np.put_along_axis(ranked.kept, indices, True, 1)
    for got, want in zip((values, indices), ranked.best(30, True), strict=True):
        assert_same(got, want)


def test_it_ends_when_the_shadow_goes_or_the_launch_is_cancelled(device, rng):
    table, queries = normal(rng, np.float32, N, 32, 1)
    shadowed = Shadowed(device, table)
    EveryChance(device, lambda: setattr(shadowed, "blocks", None))
    assert not shadowed.search(queries, Metric.DOT, 1)
    device.launch.cancel()
    with pytest.raises(Cancelled):
        shadowed.search(queries, Metric.DOT, 1)


def test_the_float_scan_is_chosen_where_it_is_faster_or_needed(device, rng):
    table = device.out(np.float32, (1, 128)).broadcast_to((1 << 20, 128))
    mask = device.put(coin(rng, (1, 1))).broadcast_to((1, 1 << 20))

    def is_chosen(k=10, metric=Metric.DOT, largest=True, **group):
        return device.backend.shadow_is_faster(table, k, metric, largest, [QueryGroup(1, **group)])

    assert is_chosen()
    assert is_chosen(1000, Metric.L2, False, mask=mask, density=0.3, scale=0.1)
    assert not is_chosen(mask=mask, density=0.05)
    assert not is_chosen(50_000)
    assert not is_chosen(largest=False)
    assert not is_chosen(metric=Metric.L2)
    assert not any(is_chosen(scale=scale) for scale in (0, -1, np.inf, np.nan))
