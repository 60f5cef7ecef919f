"""A client in other processes: pickled, spawned and forked."""

import asyncio
import multiprocessing
import operator
import pickle
import subprocess
import sys

import pytest

import tensorsift as ts

FORKING = """
import asyncio, os, signal, sys, threading, time
import numpy as np, tensorsift as ts

address, mode = sys.argv[1:]
c, large = ts.connect(address), np.zeros(3 << 20, "u1")
slow = ts.topk(ts.score(ts.full((1 << 20, 64), 1, "f4"), ts.full((1 << 16, 64), 1, "f4")), 1).indices[0]

async def awaited(again=False):
    async with ts.aio.connect(address) as client:
        while await client.get("x") == 1 and again:
            await asyncio.sleep(0.005)

def in_background(client):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(client.get("x"), loop).result()

def repeatedly(call):
    def repeat():
        while True:
            call()
    threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.2)

idle = ts.aio.connect(address)
c.put("x", 1)
{
    "idle": lambda: c.put("large", large),
    "calling": lambda: repeatedly(lambda: c.get("x")),
    "streaming": lambda: repeatedly(lambda: c.put("large", large)),
    "after asyncio": lambda: asyncio.run(awaited()),
    "during asyncio": lambda: repeatedly(lambda: asyncio.run(awaited(again=True))),
    "inside asyncio": lambda: None,
    "beside asyncio": lambda: in_background(idle),
    "in a long call": lambda: repeatedly(lambda: c.run(slow)),
}[mode]()

def fork(turn):
    if not (child := os.fork()):
        signal.alarm(30)
        time.sleep(0.05)  # gRPC's new threads then find whatever the parent had under way.
        try:
            c.put("child", large if turn % 2 else 1)
            print("worked", flush=True)
        except ts.Error as error:
            print(error.reason, "spawn" in str(error), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

async def fork_between_calls(turn):
    await idle.get("x")
    running = asyncio.create_task(idle.get("x"))
    await asyncio.sleep(0)
    fork(turn)
    assert await running == 1

for turn in range(1 if "long" in mode else 4):
    asyncio.run(fork_between_calls(turn)) if mode == "inside asyncio" else fork(turn)
assert c.stat("x").shape == ()
os._exit(0)
"""


@pytest.mark.parametrize(
    ("mode", "outcome"),
    [
        ("idle", "worked"),
        ("calling", "worked"),
        ("streaming", "worked"),
        ("after asyncio", "worked"),
        ("during asyncio", "FORKED True"),
        ("inside asyncio", "FORKED True"),
        ("beside asyncio", "FORKED True"),
        ("in a long call", "FORKED True"),
    ],
)
def test_a_fork_works_or_names_spawn(c, mode, outcome):
    done = subprocess.run([sys.executable, "-c", FORKING, c.address, mode], capture_output=True, text=True)
    assert (done.returncode, set(done.stdout.splitlines())) == (0, {outcome}), done.stderr


def test_a_spawned_worker_connects_by_itself(c):
    table = c.put("t", [5, 6, 7])
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        assert workers.apply(operator.methodcaller("run", ts.gather(table, [2])), [c]).tolist() == [7]


def test_a_pickle_keeps_the_token_and_owns_no_server(serve, tmp_path):
    (tokens := tmp_path / "tokens").write_text("secret")
    address = serve("--token-file", tokens).address

    async def listed(client):
        async with client:
            return await client.list()

    with pickle.loads(pickle.dumps(ts.connect(address, token="secret"))) as copy:
        assert copy.list() == []
    assert asyncio.run(listed(pickle.loads(pickle.dumps(ts.aio.connect(address, token="secret"))))) == []
    with ts.local("--device", "cpu") as owner:
        pickle.loads(pickle.dumps(owner)).close()
        assert owner.list() == []
