"""The index of a stored tensor's keys gives a scan's answers, whatever happens to the tensor."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_server.ir.key_index import KeyIndex
from tests.support.in_process import InProcess, in_event_loop
from tests.support.metrics import growth, scrape, total
from tests.support.servers import wait_until

MISSING = np.iinfo(np.int64).max
N = 6000
KEYS = ts.Value("keys")
METRICS = "--metrics-listen", "127.0.0.1:0"


@pytest.fixture(scope="module")
def server(backend_server):
    with backend_server(*METRICS) as started:
        yield started
        started.check_log()


def first_rows(keys, wanted):
    rows = {key.tobytes(): row for row, key in reversed(list(enumerate(keys)))}
    return [rows.get(key.tobytes(), MISSING) for key in wanted]


def build_index(c, wanted):
    """A look-up asks for the index."""
    wait_until(lambda: c.run(ts.index_of(KEYS, wanted)) is not None and c.stat("keys").derived)


def uses(server, counter, action):
    return growth(server, action)("tensorsift_optimisations_total", name=counter)


def check(c, keys, wanted):
    assert c.run(ts.index_of(KEYS, wanted)).tolist() == first_rows(keys, wanted)


def random_change(rng, keys, draw):
    """The new value, as a program and as an array."""
    kind, count, changed = rng.integers(7), rng.integers(1, 40), keys.copy()
    rows, new = rng.choice(len(keys), count, replace=False), draw(count)
    if kind == 0:
        return ts.concat([KEYS, new]), np.concatenate([keys, new])
    if kind == 1:
        return KEYS[: len(keys) - count], keys[:-count]
    if kind == 2:  # A deletion that moves the last rows into the gaps.
        changed[rows] = keys[-count:]
        return ts.scatter(KEYS, rows, KEYS[-count:])[: len(keys) - count], changed[:-count]
    if kind == 3:
        changed[rows] += new
        return ts.scatter(KEYS, rows, new, reduce="add"), changed
    if kind == 4:  # Single elements, which are parts of wide keys.
        at = rng.choice(keys.size, count, replace=False)
        changed.reshape(-1)[at] = new.reshape(-1)[:count]
        coordinates = np.transpose(np.unravel_index(at, keys.shape))
        return ts.scatter_nd(KEYS, coordinates, new.reshape(-1)[:count]), changed
    changed[rows] = keys[rows[::-1]] if kind == 5 else new
    return ts.scatter(KEYS, rows, changed[rows]), changed


DRAWS = {
    "random": lambda rng, count: rng.integers(-(2**63), 2**63, count),
    "high-bit": lambda rng, count: rng.integers(1 << 20, size=count).astype(np.uint64) << 44,
    "repeated": lambda rng, count: rng.integers(N // 3, size=count, dtype=np.int32),
    "wide": lambda rng, count: rng.integers(40, size=(count, 3), dtype=np.int16),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_random_updates_appends_and_truncations(server, c, kind):
    rng = np.random.default_rng(list(DRAWS).index(kind))
    c.put("keys", keys := DRAWS[kind](rng, N))

    def change_and_look_up():
        nonlocal keys
        for _ in range(60):
            build_index(c, keys[:1])
            old, (value, keys) = keys, random_change(rng, keys, lambda count: DRAWS[kind](rng, count))
            c.put("keys", value)
            shared = min(len(old), len(keys))
            rows = np.flatnonzero((old[:shared] != keys[:shared]).reshape(shared, -1).any(1))
            check(c, keys, np.concatenate([old[rows], keys[rows], old[-40:], keys[-40:], keys[::200]]))
        check(c, keys, keys)

    counted = growth(server, change_and_look_up)
    assert counted("tensorsift_optimisations_total", name="key_index.updated") > 30
    builds, scans = (
        counted("tensorsift_optimisations_total", name=name) for name in ("derived.built", "keys.scanned")
    )
    assert (builds, scans < 5) == (1, True) or kind in ("repeated", "wide")


@pytest.mark.parametrize(
    "replace",
    [lambda keys: keys[::-1], lambda keys: keys.reshape(-1, 2), lambda keys: keys.astype(np.int32) + 1],
    ids=["values", "shape", "dtype"],
)
def test_a_replacement_has_an_index_of_its_own(server, c, replace):
    c.put("keys", old := np.arange(N) * 3)
    build_index(c, old[:1])
    c.put("keys", ts.reshape(KEYS, (-1, 2)) if (keys := replace(old)).ndim == 2 else keys)
    check(c, keys, keys[::7])
    build_index(c, keys[:1])
    assert uses(server, "key_index.used", lambda: check(c, keys, keys[::7])) == 1


def test_a_call_sees_its_own_changes_to_the_keys(c):
    c.put("keys", keys := np.arange(N) * 3)
    build_index(c, keys[:1])
    changed = ts.concat([ts.scatter(KEYS, [1], [-1]), [-2]])
    found = c.run([ts.index_of(version, [3, -1, -2]) for version in (KEYS, changed)], store={"keys": changed})
    assert [rows.tolist() for rows in found] == [[1, MISSING, MISSING], [MISSING, 1, N]]


def test_an_index_that_fills_up_is_built_again_with_room_to_grow(server, c):
    keys = np.random.default_rng(0).permutation(8 * N)
    c.put("keys", keys[:N])

    def grow():
        for length in range(N, len(keys), 1000):
            build_index(c, keys[:1])
            c.put("keys", ts.concat([KEYS, keys[length : length + 1000]]))
            check(c, keys[: length + 1000], keys[::50])

    assert 3 <= uses(server, "derived.built", grow) <= 8


def test_isin_uses_the_index_of_a_stored_set(server, c):
    c.put("keys", keys := np.arange(N) << 40)
    x, found = np.array([[0, 1], [5 << 40, N << 40]]), []
    wait_until(lambda: uses(server, "key_index.used", lambda: found.append(c.run(ts.isin(x, KEYS)))))
    assert all(np.array_equal(answer, np.isin(x, keys)) for answer in found)


def test_explain_stat_and_the_metrics_show_an_index(server, c):
    c.put("keys", keys := np.arange(N))
    assert "by a scan until" in str(c.explain(ts.index_of(KEYS, [1])))
    assert c.stat("keys").derived == {}
    build_index(c, keys[:1])
    assert "by the key index of 'keys'" in str(c.explain(ts.index_of(KEYS, [1])))
    (kind, nbytes), *others = c.stat("keys").derived.items()
    assert (kind, others) == ("key index", [])
    assert 16 * N <= nbytes <= 20 * N
    assert total(scrape(server), "tensorsift_memory_bytes", use="derived") == nbytes
    c.delete("keys")
    wait_until(lambda: not total(scrape(server), "tensorsift_memory_bytes", use="derived"))


def test_readers_find_every_id_while_writers_move_them(c):
    """The rows of two tensors move together, so each look-up must give its own id's value."""
    ids, done = np.random.default_rng(0).permutation(N) << 32, threading.Event()
    c.run(store={"keys": ids, "values": -ids})

    def write(seed):
        rng = np.random.default_rng(seed)
        for _ in range(60):
            rows = rng.choice(N, 50, replace=False)
            c.run(store={n: ts.scatter(c[n], rows, ts.gather(c[n], rows[::-1])) for n in ("keys", "values")})

    def read(count):
        while not done.is_set():
            assert np.array_equal(c.run(ts.gather(c["values"], ts.index_of(KEYS, ids[:count]))), -ids[:count])

    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(read, count) for count in (30, N)]
        try:
            list(threads.map(write, range(2)))
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert c.stat("keys").derived


def test_a_restart_builds_the_index_again(serve, tmp_path):
    flags, keys = ("--data-dir", tmp_path, *METRICS), np.arange(N + 1) * 5
    first = serve(*flags)
    first.client.put("keys", keys[:N])
    build_index(first.client, keys[:1])
    first.client.put("keys", ts.concat([KEYS, keys[N:]]))
    first.process.kill()
    first.process.wait()
    c = (second := serve(*flags)).client
    assert c.stat("keys").derived == {}
    check(c, keys, keys[::-100])
    build_index(c, keys[:1])
    assert uses(second, "key_index.used", lambda: check(c, keys, keys[::-100])) == 1


def test_memory_pressure_evicts_the_index_and_fails_no_call(serve, pytestconfig):
    """The repeated look-up has a compiled plan, which must not read the index's memory once it is reused."""
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("no flag sets a GPU's budget")
    server, keys = serve("--memory", "16MiB", *METRICS), np.arange(200_000) * 3
    c = server.client

    def look_up():
        for start in range(5):
            assert c.run(ts.index_of(KEYS, keys[start::50_000])).tolist() == [*range(start, 200_000, 50_000)]

    c.put("keys", keys)
    build_index(c, keys[:1])
    look_up()
    assert uses(server, "derived.evicted", lambda: c.put("large", ts.full((12 << 20,), 1, "uint8"))) == 1
    assert uses(server, "keys.scanned", look_up) == 5
    assert c.stat("keys").derived == {}
    c.delete("large")
    build_index(c, keys[:1])
    assert uses(server, "keys.scanned", look_up) == 0
    server.check_log()


@in_event_loop
async def test_commits_between_the_steps_of_a_build(pytestconfig):
    rng, process, commits = np.random.default_rng(1), InProcess(pytestconfig.getoption("backend")), 0
    process.executor.engine.builder.step_bytes = 20_000
    while commits < 5:  # A whole build may pass while one commit waits for a compile.
        await process.run(store={"keys": (keys := rng.integers(2**62, size=N))})
        await process.run(ts.index_of(KEYS, keys[:1]))
        seen, commits = [keys], 0
        while not (entry := process.store.catalogue.get("keys")).ready(KeyIndex):
            commits += bool(entry.derived)
            value, keys = random_change(rng, keys, lambda count: rng.integers(2**62, size=count))
            await process.run(store={"keys": value})
            await asyncio.sleep(0)
            seen.append(keys)
        wanted = np.unique(np.concatenate(seen))
        assert (await process.run(ts.index_of(KEYS, wanted)))[0].tolist() == first_rows(keys, wanted)


@in_event_loop
async def test_a_call_that_a_commit_overtakes_finds_the_keys_of_its_own_snapshot(pytestconfig):
    """The look-up comes after a long stage, during which the keys and their index change."""
    process, keys = InProcess(pytestconfig.getoption("backend")), np.arange(N)
    await process.run(store={"keys": keys, "large": np.zeros(4 << 20)})
    while not process.store.catalogue.get("keys").ready(KeyIndex):
        await process.run(ts.index_of(KEYS, [1]))
    delay = ts.cast(ts.sum(ts.cumsum(ts.cumsum(ts.Value("large")))), "int64")
    reading = asyncio.create_task(process.run(KEYS[:3], ts.index_of(KEYS, KEYS[:3] + delay)))
    while not reading.done():
        keys[:3] += N
        await process.run(store={"keys": ts.scatter(KEYS, [0, 1, 2], keys[:3])})
        await asyncio.sleep(0)
    seen, rows = await reading
    assert (rows.tolist(), seen[0] < keys[0]) == ([0, 1, 2], True)
