"""Every release must open the folders of every earlier format. Never make an archive again: add one.

format-1.tar.xz has the folders of a server and of a shard, both killed, so that their logs count too.
"""

import asyncio
import contextlib
import hashlib
import sqlite3
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import xxhash

import tensorsift as ts
from tensorsift.v1 import service_pb2
from tensorsift_server.store.disk.folder import FORMAT
from tests.service.faults.states import held, local_pool, local_store, same_state, served

DTYPES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def archive(version):
    return Path(__file__).with_name(f"format-{version}.tar.xz")


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(archive(1)) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path


def with_any_etags(arrays):
    return {name: (None, array) for name, array in arrays.items()}


def test_every_format_has_an_archive():
    assert all(archive(version).exists() for version in range(1, FORMAT + 1))


def test_a_server_opens_format_1(start, version_1):
    patched = np.zeros((12, 4), np.int32)
    patched[[1, 8]], patched[3, 2], patched[10:] = 1, 5, 9
    arrays = {dtype: np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES} | {
        "bool": np.array([[False, True, False], [True, False, True]]),
        "scalar": np.array(1.5, np.float32),
        "empty": np.zeros((0, 3), np.int8),
        "名前/a.b:c": np.array([7]),
        "expires": np.array([2]),
        "from a gpu": np.arange(4, dtype=np.float32),
        "patched": patched.reshape(6, 8),
        "checkpointed": np.arange(40, dtype=np.int16),
        "files": np.repeat(np.array([1, 2], np.uint8), [1_200_000, 1_100_000]).reshape(-1, 1000),
    }
    if time.time() < 1798222798:  # A clock that is behind the archive's.
        arrays["expired"] = np.array([1])
    with start(version_1 / "server") as server:
        found, c = served(server), server.client
        assert same_state(found, with_any_etags(arrays))
        assert found["expires"].info.expire_time.seconds == 4798222796
        assert "was on cuda:0, and is now on cpu" in server.log()
        c.put("patched", ts.concat([c["patched"], c["patched"][:1]]), etag="82c77b03c1382751d3329520")
    arrays["patched"] = arrays["patched"][[*range(6), 0]]
    assert same_state(served(start(version_1 / "server")), with_any_etags(arrays))


def test_a_shard_opens_format_1(version_1):
    async def settle(store):
        assert (store.journal.staged(), store.journal.notes) == (["t1"], {"old": b"1"})
        await store.settle("t1", keep=True)
        await store.journal.restore(store, local_pool())
        assert store.journal.notes == {"new": b"\xff"}
        return held(store)

    rows = np.arange(40_000).reshape(-1, 4)
    arrays = {
        "patched": np.concatenate([rows[:2], -rows[:1], rows[3:]]),
        "replaced": rows + 1,
        "new": rows[0],
    }
    with local_store(version_1 / "shard") as store:
        assert same_state(asyncio.run(settle(store)), with_any_etags(arrays))


def test_request_ids_are_filed_as_format_1_says(start, version_1):
    """The archive's own are long expired. A call that is repeated across an upgrade must find its reply."""

    def digest(*parts):
        counted = b"".join(len(part).to_bytes(8, "big") + part for part in parts)
        return hashlib.blake2b(counted, digest_size=16).digest()

    request, reply = service_pb2.RunRequest(deletes=["bool"]), service_pb2.RunResponse(device="as recorded")
    key = digest(hashlib.sha256(b"secret").digest(), b"id")
    data = digest(request.SerializeToString()) + reply.SerializeToString()
    with contextlib.closing(sqlite3.connect(version_1 / "server" / "catalogue.db")) as db, db:
        sealed = xxhash.xxh3_64_digest(key + data) + data
        db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (key, time.time(), sealed))
    (tokens := version_1 / "tokens").write_text("secret")
    server, request.request_id = start(version_1 / "server", "--token-file", tokens), "id"
    assert server.stub.Run(request, metadata=[("authorization", "Bearer secret")]) == reply
