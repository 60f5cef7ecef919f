"""The SDK's clients: their arguments, their results and their retries."""

import asyncio
import collections
import doctest
import inspect
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

import tensorsift as ts
from tensorsift._shared import wire
from tests.support.arrays import DTYPES, any_bits, assert_same, scrambled
from tests.support.servers import wait_until


@pytest.mark.parametrize("module", ["_ops", "_values", "_client", "_local", "aio"])
def test_docstring_examples(c, module):
    failed, attempted = doctest.testmod(getattr(ts, module), extraglobs={"c": c, "ts": ts, "np": np})
    assert attempted
    assert not failed


def test_the_two_clients_have_the_same_methods():
    def surface(client):
        return {name: inspect.signature(method) for name, method in vars(client).items() if name[0] != "_"}

    assert surface(ts.Client) == surface(ts.aio.Client)


def test_run_returns_writable_arrays_in_the_same_containers(c):
    x, Two = c.put("x", [1, 2]), collections.namedtuple("Two", "a b")
    got = c.run({"list": [x[0], (x[1],)], "named": Two(x[0], x[0])}, x)
    assert got[0] == {"list": [1, (2,)], "named": Two(1, 1)}
    assert type(got[0]["named"]) is Two
    assert got[1].flags.writeable
    assert got[1].flags.aligned
    assert (c.run(), c.run([])) == (None, [])


def test_nothing_downloads_implicitly(c):
    for use in (bool, list, np.asarray):
        with pytest.raises(TypeError, match=r"client\.run"):
            use(c["x"])


@pytest.mark.parametrize(
    "build",
    [
        lambda: ts.topk("x", 1),
        lambda: ts.topk([[1], [1, 2]], 1),
        lambda: ts.topk([None], 1),
        lambda: ts.topk(np.complex64([1]), 1),
        lambda: ts.topk(np.ma.array([1]), 1),
        lambda: ts.topk([1], 1.5),
        lambda: ts.topk([1], 2**63),
        lambda: ts.cast([1], "float8"),
        lambda: ts.scatter([1], [0], 1, reduce="mul"),
        lambda: ts.full(1, 1, "int8")[[0], [0]],
        lambda: ts.full(1, 1, "int8")[0, :, [0]],
        lambda: ts.full(1, 1, "int8")["a"],
        lambda: ts.full(1, 1, "int8")[0.5:],
        lambda: ts.full(1, 1, "int8").reshape(1.5),
        lambda: ts.topk({1}, 1),
        lambda: ts.topk([1j], 1),
        lambda: ts.topk([10**400], 1),
        lambda: ts.concat(5),
        lambda: ts.score([[1.0]], [1.0], metric=["l2"]),
        lambda: ts.connect(50051),
        lambda: ts.connect([]),
        lambda: ts.connect(timeout="1"),
        lambda: ts.connect(tls="/no/such/file.pem"),
        lambda: ts.connect()["\ud800"],
        lambda: ts.connect(token="secret\n"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(build):
    with pytest.raises(ts.InvalidArgument):
        build()


@pytest.mark.parametrize(
    "option",
    [{"ttl": "1h"}, {"request_id": 7}, {"device": 0}, {"timeout": "1"}, {"store": [1]}, {"delete": 7}],
)
def test_a_bad_option_is_refused_with_what_arrived(c, option):
    ((name, given),) = option.items()
    with pytest.raises(ts.InvalidArgument, match=re.escape(f"{name} is {given!r}; use ")):
        c.run(**{"store": {"a": 1}} | option)
    assert c.list() == []


def test_errors_are_also_built_in_exceptions(c):
    with pytest.raises(KeyError) as caught:
        c.get("absent")
    assert str(caught.value) == "no tensor is named 'absent'"
    assert pickle.loads(pickle.dumps(caught.value)).reason == "NO_SUCH_TENSOR"
    with pytest.raises(ValueError, match="k is 5"):
        c.run(ts.topk([1], 5))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout_goes_up_and_comes_back(c, rng, dtype):
    for shape in [(), (0, 3), (5, 7), (2, 3, 200_001)]:
        x = any_bits(rng, dtype, shape)
        assert_same(c.run(c.put("x", scrambled(rng, x))), x)


def test_large_big_endian_arrays_lists_and_dlpack(c):
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = np.arange(600_000)
    for form in (x.astype(">i8"), x.tolist(), Exporter(x[::-1].copy()[::-1])):
        assert_same(c.run(c.put("x", form)), x)
    assert_same(c.run(ts.where(True, x.tolist(), np.int32([0]))), x.astype("i4"))


def test_a_chain_of_4096_nodes_runs(c):
    value = c.put("x", [1, -2])
    for _ in range(4096):
        value = value[::-1]
    assert c.run(value).tolist() == [1, -2]


def test_threads_share_a_client(c):
    with ThreadPoolExecutor(8) as threads:
        got = list(threads.map(lambda n: c.run(ts.topk([n, 0], 1))[0].item(), range(200)))
    assert got == list(range(200))


def test_the_in_operator_asks_the_server(c):
    c.put("a", 1)
    assert ("a" in c, "b" in c, "" in c, 5 in c) == (True, False, False, False)
    with pytest.raises(ts.Error, match="stat"):
        assert "a" in ts.aio.connect(c.address)


def test_selections_have_named_parts(c):
    x = c.put("x", [3, 9, 4])
    best = ts.topk(x, 2)
    assert [array.tolist() for array in c.run(best.values, best.indices)] == [[9, 4], [1, 2]]
    assert c.run(best).indices.tolist() == c.run(ts.cond_take(x, x > 3)).indices.tolist() == [1, 2]


def test_the_asyncio_client(c):
    big = np.arange(5_000_000)

    async def main():
        async with ts.aio.connect(c.address) as client:
            table = await client.put("t", big)
            assert_same(await client.get("t"), big)
            rows = await asyncio.gather(*(client.run(ts.gather(table, n)) for n in range(20)))
            assert rows == list(range(20))
            assert [handle.etag for handle in await client.list()] == [(await client.stat("t")).etag]
            assert (await client.explain(table)).outputs == [(big.dtype, big.shape)]
            with pytest.raises(ts.InvalidArgument, match="not a name"):
                await client.put("", big)
            await client.delete("t")
            with pytest.raises(ts.NotFound):
                await client.get("t")

    asyncio.run(main())


@pytest.fixture
def lossy_proxy(server):
    """The address of a proxy that forwards every Run, and drops the first reply, the third, and so on."""
    forward, calls = server.channel.unary_unary(f"/{wire.SERVICE}/Run"), []

    def run(raw, context):
        calls.append(reply := forward(raw))
        return context.abort(grpc.StatusCode.UNAVAILABLE, "lost") if len(calls) % 2 else reply

    def relay_errors(raw, context):
        try:
            return run(raw, context)
        except grpc.RpcError as failure:
            context.set_trailing_metadata(failure.trailing_metadata())
            context.abort(failure.code(), failure.details())

    proxy = grpc.server(ThreadPoolExecutor(2))
    handlers = {"Run": grpc.unary_unary_rpc_method_handler(relay_errors)}
    proxy.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, handlers)])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    yield f"127.0.0.1:{port}"
    proxy.stop(0)


def test_a_lost_reply_is_retried_and_applied_once(c, lossy_proxy):
    add = ts.scatter(c.put("t", [0]), [0], 1, reduce="add")
    with ts.connect(lossy_proxy) as client:
        assert client.put("t", add).etag == c.stat("t").etag
        with pytest.raises(ts.AlreadyApplied):
            client.run(add, store={"t": add})
    assert c.get("t").tolist() == [2]


def test_local_ends_its_server():
    with ts.local("--device", "cpu") as client:
        child = psutil.Process(client._server.pid)
        assert client.run(client.put("x", 3)) == 3
    assert not child.is_running()
    with pytest.raises(ts.FailedPrecondition, match="closed"):
        client.list()
    with pytest.raises(ts.FailedPrecondition, match="not a size"):
        ts.local("--memory", "lots")


def test_a_local_server_ends_with_its_parent():
    script = "import os, tensorsift as ts; c = ts.local(); print(c._server.pid, flush=True); os._exit(0)"
    pid = int(subprocess.check_output([sys.executable, "-c", script]))

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)
