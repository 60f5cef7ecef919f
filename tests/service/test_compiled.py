"""A repeated small read runs as a compiled plan, and gives what the interpreter would, whatever changes."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorsift as ts
from tensorsift._calls import _program
from tests.support.arrays import DTYPES, assert_same, awkward
from tests.support.metrics import growth
from tests.support.paths import PATHS, connect
from tests.support.programs import Builder
from tests.support.servers import Server, wait_until

T = ts.Value("t")


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", "--metrics-listen", "127.0.0.1:0") as started:
        wait_until(started.is_serving, 600)
        yield started
        started.check_log()


@pytest.fixture(params=PATHS)
def c(server, request):
    with connect(server, request.param) as client:
        yield client
        client.run(delete=[handle.name for handle in client.list()])


def uses(server, action):
    grown = growth(server, action)
    return lambda counter: grown("tensorsift_optimisations_total", name=counter)


def test_look_ups_of_any_length_are_compiled_and_right(server, c, rng):
    table = rng.standard_normal((500 + int(rng.integers(1000)), 24), np.float32)
    c.put("t", table)

    def look_up(lengths):
        for length in lengths:
            ids = rng.integers(-500, 500, length)
            assert_same(c.run(ts.gather(T, ids)), table[ids])

    look_up([3, 3])
    used = uses(server, lambda: look_up([*range(4, 40)] * 2))
    assert (used("plan.compiled"), used("plan.laid_out"), used("job.inline")) == (72, 36, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_of_every_size(server, rng, dtype):
    c = server.client
    for row in (), (1,), (3,), (2, 8), (5000,):
        table, other = awkward(rng, dtype, (9, *row)), rng.integers(0, 9, 20)
        c.run(store={"t": table, "other": other})
        for shape, index_dtype in [((5,), "i8"), ((2, 3), "i8"), ((), "i8"), ((5,), "u1")] * 3:
            ids = rng.integers(0, 9, shape).astype(index_dtype)
            rows, chained, same = c.run(
                T[ids], ts.gather(T, ts.gather(c["other"], ids)), ts.gather(T, ids, -len(table.shape))
            )
            assert_same(rows, table[ids.reshape(-1)].reshape(shape + row))
            assert_same(same, rows)
            assert_same(chained, table[other[ids.reshape(-1)]].reshape(shape + row))


def test_a_look_up_follows_every_change_of_its_table(c, rng):
    def check(table):
        for _ in range(3):
            ids = np.array([0, len(table) - 1, -1, int(rng.integers(len(table)))])
            assert_same(c.run(ts.gather(T, ids)), table[ids])
            with pytest.raises(
                ts.InvalidArgument, match=f"is {len(table)}, but axis 0 has size {len(table)}"
            ):
                c.run(ts.gather(T, np.array([0, 0, len(table), 0])))

    c.put("t", table := rng.standard_normal((6, 4)))
    check(table)
    table[[0, 5]] = 7
    c.put("t", ts.scatter(T, [0, 5], 7))
    check(table)
    for added in 1, 100_000, 300_000:  # In place, by a copy, and by remapping.
        c.put("t", ts.concat([T, more := rng.standard_normal((added, 4))]))
        check(table := np.concatenate([table, more]))
    c.put("t", T[:3])
    check(table := table[:3])
    c.put("t", ts.reshape(T, (6, 2)))
    check(table.reshape(6, 2))
    for table in np.arange(12, dtype="i2").reshape(6, 2), np.arange(5), np.ones((2, 0)), np.eye(3):
        c.put("t", table)
        check(table)
    c.put("t", T, ttl=0.2)
    c.run(ts.gather(T, ids := np.zeros(4, int)))
    time.sleep(0.2)
    with pytest.raises(ts.NotFound):
        c.run(ts.gather(T, ids))


PROGRAMS = {
    "fill": lambda ids, x: ts.gather(T, ids * 3, fill=-1),
    "search": lambda ids, x: [*ts.topk(ts.score(T, x), 2, mask=T[:, 0] > 0), ts.gather(T, ids)],
    "topk": lambda ids, x: [*ts.topk(x, 2), *ts.topk(np.tile(x, 500) * np.arange(2000, dtype="f4"), 50)],
    "coordinates": lambda ids, x: [
        ts.gather_nd(T, ids[:, None]),
        ts.gather_elements(T, ids[None, :3] % 4, 1),
    ],
    "where": lambda ids, x: ts.where(x > 0, x, ts.gather(T, ids.astype("i4")))[::-1].T,
    "bags": lambda ids, x: ts.embedding_bag(T, ids, [0]),
    "selection": lambda ids, x: [*ts.cond_take(x, x > float(ids.sum() % 3)), ts.nonzero(x > 9)],
    "views": lambda ids, x: [T[4:].T, ts.gather(T.T, ids % 4), ts.where(x > 0, x, 0.5)[::-1]],
    "broadcast": lambda ids, x: T[: len(ids) % 2 + 1] < x,
    "literals": lambda ids, x: ts.gather(T, (ids / 1 if len(ids) == 3 else ids).tolist()),
}


@pytest.fixture(scope="module")
def interpreter():
    with Server("--device", "cpu", "--no-optimise") as started:
        yield started.client


def outcome(c, program):
    try:
        result = c.run(program)
    except ts.InvalidArgument as error:
        return [], f"{error.reason}: {error}"
    return result if isinstance(result, list) else [result], ""


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_errors_are_the_interpreter_s_as_lengths_change(server, interpreter, c, rng, name):
    def compare():
        for rows in 8, 4, 0, 9:
            table = rng.integers(-3, 4, (rows, 4)).astype("f4")
            for client in c, interpreter:
                client.put("t", table)
            for length in 2, 2, 2, 1, 3, 0, 2, 5:
                program = PROGRAMS[name](
                    rng.integers(0, 8, length), rng.integers(-3, 4, (length, 4)).astype("f4")
                )
                (got, error), (expected, expected_error) = outcome(c, program), outcome(interpreter, program)
                assert error == expected_error
                for array, expected_array in zip(got, expected, strict=True):
                    assert_same(array, expected_array)

    assert uses(server, compare)("plan.compiled") >= 5


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "bfloat16", "float32"])
def test_random_programs_on_new_data_equal_the_interpreter(server, interpreter, rng, dtype):
    """Each op in turn, with the elements of its inputs shuffled in place before each call."""

    def outcomes(client, seed):
        builder = Builder(random := np.random.default_rng(seed), client, np.dtype(dtype), False)
        for op in builder.ops:
            builder.pairs.clear()
            program = [
                pair.lazy for pair in builder.grow(builder.source(builder.data(builder.shape())), [op])
            ]
            for _ in range(4):
                yield outcome(client, program)
                for given in _program(program, None, (), None, None)[0].inputs:
                    if given.array.ndim and given.array.flags.writeable:
                        given.array[...] = random.permuted(given.array)

    def compare():
        for seed in rng.integers(1 << 32, size=4):
            for (got, error), (expected, expected_error) in zip(
                outcomes(server.client, seed), outcomes(interpreter, seed), strict=True
            ):
                assert error == expected_error
                for array, expected_array in zip(got, expected, strict=True):
                    assert_same(array, expected_array)

    used = uses(server, compare)
    assert used("plan.compiled") > 2 * used("plan.laid_out") > 10


def test_a_look_up_never_sees_half_of_a_large_commit(server):
    c, rows = server.client, 40_000
    c.run(store={"t": np.zeros((2 * rows, 64), "i4"), "u": np.zeros((2 * rows, 64), "i4")})
    ids, every_other = np.array([0, rows, 2 * rows - 2]), np.arange(0, 2 * rows, 2)

    def write():
        for version in range(1, 20):
            c.run(store={name: ts.scatter(c[name], every_other, version) for name in "tu"})

    def read():
        with ThreadPoolExecutor(1) as threads, connect(server, "local") as reader:
            writing = threads.submit(write)
            while not writing.done():
                assert len(np.unique(reader.run(ts.gather(T, ids), ts.gather(c["u"], ids)))) == 1
            writing.result()

    used = uses(server, read)
    assert used("plan.compiled")
    assert used("commit.in_place") == 38


def test_a_compiled_plan_keeps_no_deleted_tensor(server):
    c = server.client
    c.run(delete=[handle.name for handle in c.list()])
    c.put("t", ts.full((1 << 20, 8), 1, "f4"))
    for _ in range(3):
        c.run(ts.gather(T, [1, 5, 2]))
    c.delete("t")
    wait_until(lambda: server.used_bytes() < 64 << 10, 10)
