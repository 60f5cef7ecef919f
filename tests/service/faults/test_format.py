"""Every release must open the folders of every earlier format.

Add an archive for each new format, and never regenerate an old one.
format-1.tar.xz has the folders of a server and of a shard, both killed, so that their logs are tested too.
format-2.tar.xz has the folder of a killed server, which had loaded three names, each [1].
format-3.tar.xz has the folder of a killed server, whose tensors are shorter than their segments.
"""

import asyncio
import contextlib
import errno
import hashlib
import itertools
import shutil
import sqlite3
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import xxhash

import tensorsift as ts
from tensorsift.v1 import service_pb2, tensor_pb2
from tensorsift_server.store.disk.data_dir import FORMAT
from tests.service.faults.disk import FOREVER, Disk
from tests.service.faults.forking import StartFailed
from tests.service.faults.states import (
    after_crashes,
    local_pool,
    local_store,
    recovered,
    same_state,
    served,
    snapshot_of,
)

DTYPES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def archive(version):
    return Path(__file__).with_name(f"format-{version}.tar.xz")


def unpacked(version, folder):
    with tarfile.open(archive(version)) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture
def version_1(tmp_path):
    return unpacked(1, tmp_path)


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
    if time.time() < 1798222798:  # This machine's clock is before that tensor's expiry.
        arrays["expired"] = np.array([1])
    with start(version_1 / "server") as server:
        found, c = served(server), server.client
        assert same_state(found, with_any_etags(arrays))
        assert found["expires"].info.expire_time.seconds == 4798222796
        assert "was on cuda:0, and is now on cpu" in server.log()
        c.put("patched", ts.concat([c["patched"], c["patched"][:1]]), etag="82c77b03c1382751d3329520")
    arrays["patched"] = arrays["patched"][[*range(6), 0]]
    assert same_state(served(start(version_1 / "server")), with_any_etags(arrays))


@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC], ids=["failed", "full"])
def test_a_migration_that_ends_at_any_call_loses_nothing(start, disk, rng, full, tmp_path, error):
    """A start whose calls all fail from some point on leaves what a kill at that point would."""
    original = unpacked(1, tmp_path / "original") / "server"
    expected, formats = recovered(shutil.copytree(original, tmp_path / "whole")), set()
    for nth in itertools.count(0, 1 if full else 7):
        (tmp_path / str(nth)).mkdir()
        disk = Disk(tmp_path / str(nth), original)
        disk.fail(nth, FOREVER, error)
        with contextlib.suppress(StartFailed):
            start(disk).close()
        formats.add((disk.path / "format").read_text().split()[-1])
        assert all(same_state(found, expected) for found in after_crashes(disk, rng))
        shutil.rmtree(disk.path.parent)
        if not disk.heal():
            break
    assert formats == {"1", str(FORMAT)}
    print(f"{nth} calls failed in turn")


def test_a_migrated_folder_is_private(start, version_1):
    folder = version_1 / "server"
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    start(folder).client.put("new", np.ones(2 << 20, "u1"))
    assert [path.name for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_format_1_keeps_its_tensors_beside_a_load_file(start, version_1):
    path, same = version_1 / "m.npz", np.arange(6, dtype="i1").reshape(2, 3)
    np.savez(path, int8=same, scalar=[5], new=[6])
    with start(version_1 / "server", "--load", path) as server:
        assert "kept 'scalar', which differ" in server.log()
        assert server.client.run(server.client["scalar"], server.client["new"]) == (1.5, [6])
    np.savez(path, int8=-same, scalar=[7])
    c = start(version_1 / "server", "--load", path).client
    assert (c.get("int8").tolist(), c.get("scalar")) == ((-same).tolist(), 1.5)


def test_a_server_opens_format_2(start, tmp_path):
    np.savez(path := tmp_path / "m.npz", follows=[3], written=[1], deleted=[1])
    found = served(start(unpacked(2, tmp_path) / "server", "--load", path))
    arrays = {"follows": np.array([3]), "written": np.array([1, 2]), "file": np.ones(1_100_000, "u1")}
    assert same_state(found, with_any_etags(arrays))
    assert found["written"].info.etag == "d55f6bd95a0bf25265e788f4"


def test_a_server_opens_format_3(start, tmp_path):
    rows = np.arange(40, dtype="i2").reshape(10, 4)
    rows[[1, 6, 9]] = -1
    arrays = {
        "shortened": rows[:5],
        "cut in a row": rows.reshape(-1)[:26],
        "regrown": np.concatenate([rows[:3], np.full((2, 4), 7, "i2")]),
        "emptied": rows[:0],
        "file": np.ones(200_000, "u1"),
    }
    assert same_state(served(start(unpacked(3, tmp_path) / "server")), with_any_etags(arrays))


def test_a_shard_opens_format_1(version_1):
    async def commit_and_restore(store):
        assert (store.prepared_txns(), store.journal.notes) == (["t1"], {"old": b"1"})
        await store.commit_txn("t1")
        await store.restore(local_pool())
        assert store.journal.notes == {"new": b"\xff"}
        return snapshot_of(store)

    rows = np.arange(40_000).reshape(-1, 4)
    arrays = {
        "patched": np.concatenate([rows[:2], -rows[:1], rows[3:]]),
        "replaced": rows + 1,
        "new": rows[0],
    }
    with local_store(version_1 / "shard") as store:
        assert same_state(asyncio.run(commit_and_restore(store)), with_any_etags(arrays))


@pytest.mark.parametrize("version", [1, 2])
def test_request_ids_are_filed_as_the_format_says(start, version_1, version):
    """A call that is retried across an upgrade must find its reply.

    The archive's own receipts have expired, so this writes one as docs/storage.md specifies.
    """

    def digest(*parts):
        counted = b"".join(len(part).to_bytes(8, "big") + part for part in parts)
        return hashlib.blake2b(counted, digest_size=16).digest()

    request = service_pb2.RunRequest(writes=[{"name": "bool", "value": {"value": "x"}}])
    reply, elements = service_pb2.RunResponse(device="as recorded"), np.int16([1, 2, 3]).tobytes()
    inputs = [b"78 %d [3] 0\n" % tensor_pb2.DTYPE_INT16 + xxhash.xxh3_128_digest(elements)]
    key = digest(hashlib.sha256(b"secret").digest(), b"id")
    data = digest(request.SerializeToString(), *inputs * (version > 1)) + reply.SerializeToString()
    request.inputs.add(name="x", tensor={"dtype": "DTYPE_INT16", "shape": [3], "data": elements})
    with contextlib.closing(sqlite3.connect(version_1 / "server" / "catalogue.db")) as db, db:
        checksummed = xxhash.xxh3_64_digest(key + data) + data
        db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (key, time.time(), checksummed))
    (tokens := version_1 / "tokens").write_text("secret")
    server, request.request_id = start(version_1 / "server", "--token-file", tokens), "id"
    assert server.stub.Run(request, metadata=[("authorization", "Bearer secret")]) == reply
