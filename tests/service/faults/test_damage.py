"""Damaged files, and folders that a server must refuse."""

import contextlib
import fcntl
import os
import shutil
import sqlite3

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_server.store.disk.data_dir import FORMAT
from tests.service.faults.forking import ForkedServer, StartFailed
from tests.service.faults.states import recovered, same_array, same_state, served

LARGE = np.arange(200_000, dtype=np.float64)


@pytest.fixture(scope="module")
def originals(fork_server, tmp_path_factory):
    """The same tensors, in the folder of a server that was killed and of one that was stopped."""
    root = tmp_path_factory.mktemp("originals")
    with ForkedServer(fork_server, root / "stopped") as server:
        c = server.client
        c.run(
            store={
                "file": LARGE[:20_000],
                "grown": LARGE.reshape(-1, 1000),
                "small": np.arange(500),
                "other": np.eye(3),
            }
        )
        c.put("grown", ts.concat([c["grown"], LARGE.reshape(-1, 1000)[:140]]))
        for number in range(3):
            c.put("small", ts.scatter(c["small"], [number], [-77_000 - number]), ttl=86_400)
        state = served(server)
        shutil.copytree(root / "stopped", root / "killed", ignore=shutil.ignore_patterns("reserve"))
        server.stop()
    (root / "stopped" / "reserve").unlink()
    return root, state


@pytest.fixture
def state(originals):
    return originals[1]


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals[0] / "stopped", tmp_path / "data")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size}


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_at(pattern, bit=0):
    return lambda path: flip(path, path.read_bytes().index(pattern), bit)


def refusal(start, folder, *flags):
    """Assert that a server refuses to start and changes nothing, and return its error."""
    before = contents(folder)
    with pytest.raises(StartFailed) as failure:
        start(folder, *flags)
    assert contents(folder) == before
    return str(failure.value).splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "file", "damage", "cause"),
    [
        ("file", 0, truncate, "has 80,000 bytes of 160,000"),
        ("file", 0, lambda path: flip(path, 159_999), "fails its checksum"),
        ("file", 0, lambda path: path.unlink(), "cannot be read"),
        ("grown", 1, lambda path: flip(path, 3), "fails its checksum"),
        ("small", None, flip_at(np.int64(-77_001).tobytes()), "piece 2 in the catalogue fails"),
        ("other", None, flip_at(b'[3, 3], "etag"'), "its record in the catalogue fails"),
    ],
)
@pytest.mark.parametrize("remedy", ["replace", "delete"])
def test_damage_is_data_loss_by_name(start, folder, state, name, file, damage, cause, remedy):
    files = sorted(folder.glob("tensors/*"), key=lambda path: path.stat().st_size)
    assert len(files) == 3  # The second is a patch.
    damage(folder / "catalogue.db" if file is None else files[file])
    others = {other: stored for other, stored in state.items() if other != name}
    with start(folder) as server:
        c, found = server.client, served(server)
        assert found.pop(name).array is None
        assert same_state(found, others)
        assert f"{name!r} is damaged" in server.log().replace('"', "'")
        for use in (
            c.get,
            lambda _: c.put(name, ts.concat([c[name], c[name]])),
            lambda _: c.explain(c[name]),
        ):
            with pytest.raises(ts.DataLoss, match=f"{name}.* is damaged: .*{cause}") as loss:
                use(name)
            assert loss.value.reason == "DAMAGED"
        if remedy == "replace":
            c.put(name, [1, 2])
            c.put(name, ts.concat([c[name], [3]]))
        else:
            c.delete(name)
    found = served(start(folder))
    assert remedy == "delete" or same_array(found.pop(name).array, np.array([1, 2, 3]))
    assert same_state(found, others)


def test_a_restored_file_repairs_its_tensor(start, folder, state, tmp_path):
    (folder / "tensors").rename(tmp_path / "aside")
    with start(folder) as server:
        assert [name for name, found in served(server).items() if found.array is None] == ["file", "grown"]
    (tmp_path / "aside").replace(folder / "tensors")
    assert same_state(served(start(folder)), state)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("catalogue.db", truncate, "catalogue.db"),
        ("catalogue.db", lambda path: path.write_bytes(b""), "missing or empty"),
        ("catalogue.db", lambda path: path.unlink(), "missing or empty"),
        ("catalogue.db", lambda path: flip(path, 0), "not a database"),
        ("catalogue.db", flip_at(b"ize, checksum", 7), "not those of its format"),
        ("format", lambda path: path.unlink(), "`format` is missing"),
        ("format", truncate, "names no format"),
    ],
)
def test_a_damaged_database_is_refused_untouched(start, folder, file, damage, cause):
    damage(folder / file)
    error = refusal(start, folder)
    assert f"{folder} is damaged" in error
    assert cause in error


@pytest.mark.parametrize("damage", [truncate, lambda path: flip(path, path.stat().st_size - 100)])
def test_a_damaged_log_is_not_mistaken_for_a_short_one(start, originals, tmp_path, damage):
    folder = shutil.copytree(originals[0] / "killed", tmp_path / "data")
    damage(folder / "catalogue.db-wal")
    assert f"to go on without them, delete {folder / 'commits'}" in refusal(start, folder)
    (folder / "commits").unlink()
    assert start(folder).client.get("other").shape == (3, 3)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["stopped", "killed"])
def test_no_flipped_bit_in_the_database_goes_unseen(originals, state, tmp_path, rng, full, kind):
    file = "catalogue.db" if kind == "stopped" else "catalogue.db-wal"
    # Zeros are mostly free space, where a flip proves nothing.
    used = np.flatnonzero(np.fromfile(originals[0] / kind / file, np.uint8))
    outcomes = dict.fromkeys(["harmless", "by name", "refused"], 0)
    for offset in rng.choice(used, (1500 if kind == "stopped" else 200) if full else 30, replace=False):
        folder = shutil.copytree(originals[0] / kind, tmp_path / "data", copy_function=_link_or_copy)
        flip(folder / file, offset, int(rng.integers(8)))
        try:
            found = recovered(folder)
        except ts.DataLoss:
            outcomes["refused"] += 1
        else:
            sound = {name: stored for name, stored in found.items() if stored.array is not None}
            assert found.keys() == state.keys(), offset
            assert same_state(sound, {name: state[name] for name in sound}), offset
            outcomes["harmless" if len(sound) == len(state) else "by name"] += 1
        shutil.rmtree(folder)
    print(outcomes)


def _link_or_copy(source, target):
    """Segment files are immutable, so copies of a folder can share them."""
    (os.link if "/tensors/" in source else shutil.copy)(source, target)


def test_a_second_server_is_refused(start, folder, state):
    first = start(folder)
    assert f"another server is using {folder}" in refusal(start, folder)
    assert same_state(served(first), state)
    first.client.put("still", [1])


def test_a_newer_format_is_refused_untouched(start, originals, tmp_path):
    folder = shutil.copytree(originals[0] / "killed", tmp_path / "data")
    (folder / "format").write_text(f"tensorsift data folder, format {FORMAT + 1}\nand whatever it adds\n")
    names = set(folder.rglob("*"))
    assert f"has format {FORMAT + 1}, and this release reads up to format {FORMAT}" in refusal(start, folder)
    assert set(folder.rglob("*")) == names


def test_tensors_that_do_not_fit_the_budget_are_refused_and_kept(start, folder, state):
    error = refusal(start, folder, "--memory", "1MiB")
    assert "whose budget is 1,048,576; raise --memory" in error
    assert same_state(served(start(folder)), state)


def test_a_path_that_is_no_folder_is_refused(start, tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(StartFailed, match=f"cannot use {path} as a data folder"):
            start(path)
    assert (tmp_path / "file").read_text() == "mine"


def test_files_of_others_are_left_alone(start, tmp_path):
    folder = tmp_path / "odd name?#%41"
    (folder / "tensors").mkdir(parents=True)
    (folder / "tensors" / "notes.txt").write_text("mine")
    for _ in range(2):
        with start(folder) as server:
            server.client.put("../a", LARGE)
    assert (folder / "tensors" / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]


def test_a_lost_patch_is_noticed(folder):
    with contextlib.closing(sqlite3.connect(folder / "catalogue.db")) as db, db:
        db.execute("DELETE FROM pieces WHERE number = 2")
    assert [name for name, found in recovered(folder).items() if found.array is None] == ["small"]


def test_a_lock_on_the_file_alone_keeps_a_server_out_before_it_reads(start, folder):
    """This is what a server sees while another machine's, over NFS, is halfway through a write."""
    (folder / "catalogue.db").write_bytes(b"torn")
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another server is using" in refusal(start, folder)


def test_a_folder_that_already_exists_gets_private_files(start, tmp_path):
    (tmp_path / "theirs").touch()
    tmp_path.chmod(0o755)
    start(tmp_path).client.put("t", np.ones(2 << 20, "u1"))
    assert [path.name for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == ["theirs"]
