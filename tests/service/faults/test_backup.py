"""`get --all` and `put`, as a backup and its restore."""

import contextlib
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorsift as ts
from tensorsift_server.cli import files, snapshot
from tests.service.faults.states import same_array, same_state, served
from tests.support.arrays import DTYPES, any_bits
from tests.support.servers import COMMAND, wait_until

ROWS = 24  # Rows of 1 MiB. They exceed one message, so the server streams them from the stored buffer.


def command(server, *arguments, limits="true"):
    line = [
        "sh",
        "-c",
        f'{limits} && exec "$@"',
        "sh",
        *COMMAND,
        *arguments,
        "--server",
        server.client.address,
    ]
    return subprocess.run(line, capture_output=True, text=True)


def saved(path):
    return {name: tensor.read() for name, tensor in files.find_tensors([path]).items()}


def after_each(monkeypatch, owner, name, *actions):
    """Patch a function so that each call is followed by the next action, until none is left."""
    original, left = getattr(owner, name), list(actions)

    def followed(*arguments):
        result = original(*arguments)
        if left:
            left.pop(0)()
        return result

    monkeypatch.setattr(owner, name, followed)


def test_a_backup_restores_every_kind_of_tensor_in_one_commit(start, tmp_path, rng):
    arrays = {f'{dtype} "名/..': any_bits(rng, dtype, (3, 5)) for dtype in DTYPES}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 2)), "large": any_bits(rng, "int8", (3 << 20,))}
    arrays |= {str(number): np.array([number]) for number in range(300)}
    source, path = start(None), tmp_path / "backup.safetensors"
    source.client.run(store=arrays)
    assert command(source, "get", "--all", "-o", path).stderr == ""
    assert all(array.flags.aligned for array in saved(path).values())
    with safetensors.safe_open(path, "numpy") as file:
        assert all(same_array(file.get_tensor(name), array) for name, array in arrays.items())
    with start(tmp_path / "data") as target:
        assert command(target, "put", path, limits="ulimit -n 128").stderr == ""
    assert int.from_bytes((tmp_path / "data" / "commits").read_bytes()[8:], "little") == 1
    expected = {name: (None, array) for name, array in arrays.items()}
    assert same_state(served(start(tmp_path / "data")), expected)


def test_a_folder_of_more_files_than_may_be_open(start, tmp_path):
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", [number])
    server = start(None)
    assert command(server, "put", tmp_path, limits="ulimit -Sn 128").stderr == ""
    assert len(server.client.list()) == 200


def test_an_empty_server_replaces_no_backup(start, tmp_path):
    (path := tmp_path / "good.safetensors").write_text("older")
    done = command(start(None), "get", "--all", "-o", path)
    assert (done.returncode, path.read_text()) == (1, "older")
    assert "has no tensors" in done.stderr


def test_the_backups_of_format_1_restore(start, tmp_path):
    with tarfile.open(Path(__file__).with_name("backups-1.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    arrays = {
        "a": np.arange(8, dtype="i2").reshape(4, 2),
        "名前/b": np.array(2.5),
        "none": np.zeros((0, 3), "u1"),
    }
    for name, expected in ("backup.safetensors", arrays), ("backup.npz", arrays), ("empty.safetensors", {}):
        server = start(None)
        assert command(server, "put", tmp_path / name).returncode == 0
        assert same_state(served(server), {key: (None, array) for key, array in expected.items()})


@pytest.mark.parametrize("suffix", files.SUFFIXES)
def test_a_new_backup_is_private_and_a_replaced_one_keeps_its_mode_and_link(start, tmp_path, suffix):
    c, real, link = start(None).client, tmp_path / "2026-01", tmp_path / f"latest{suffix}"
    link.symlink_to(real.name)
    for value, mode in enumerate([0o600, 0o640, 0o400]):
        c.put("latest", value)
        if real.exists():
            real.chmod(mode)
        snapshot.save(c, None, link)
        assert (link.is_symlink(), real.stat().st_mode & 0o777, saved(link)["latest"]) == (True, mode, value)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_expiry_travels_with_a_backup(start, tmp_path, suffix):
    server, path = start(None), tmp_path / f"backup{suffix}"
    c = server.client
    expires = c.put("lasting", 1, ttl=3600).expires
    c.put("forever", 2)
    c.put("brief", 3, ttl=1)
    assert len(snapshot.save(c, None, path)) == 3
    c.run(store={"lasting": 0, "forever": 0}, ttl=60)
    wait_until(lambda: "brief" not in c)
    assert re.match(r"left out 'brief', which expired at .* --ttl", command(server, "put", path).stderr)
    assert {handle.name: handle.expires for handle in c.list()} == {"forever": None, "lasting": expires}
    assert start(None, "--load", path).client.stat("lasting").expires == expires
    assert command(server, "put", path, "--ttl", "0").stderr == ""
    assert [handle.expires for handle in c.list()] == [None] * 3


def test_a_npy_backup_that_would_lose_the_expiry_is_refused(start, tmp_path):
    server = start(None)
    server.client.put("t", 1, ttl=3600)
    assert "use .safetensors" in command(server, "get", "--all", "-o", tmp_path / "t.npy").stderr


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_no_flipped_bit_restores_silently(start, tmp_path, full, suffix):
    def restored():
        return {
            name: (tensor.description, tensor.read().tobytes())
            for name, tensor in files.find_tensors([path]).items()
        }

    server, path = start(None), tmp_path / f"backup{suffix}"
    server.client.run(store={"a": np.int32([[1, 2]]), "b": np.uint8([3])}, ttl=3600)
    snapshot.save(server.client, None, path)
    whole, expected = path.read_bytes(), restored()
    for bit in range(0, 8 * len(whole), 1 if full else 3):
        path.unlink()
        path.write_bytes((int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little"))
        with contextlib.suppress(ts.InvalidArgument):
            assert restored() == expected, bit
    path.write_bytes(whole.replace(np.int32([1, 2]).tobytes(), np.int32([1, 3]).tobytes()))
    server.client.delete("b")
    assert "damaged" in command(server, "put", path).stderr
    assert "b" not in server.client


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("suffix", files.SUFFIXES)
def test_the_client_holds_no_tensor_in_memory(start, tmp_path, suffix):
    c, path, nbytes = start(None).client, tmp_path / f"t{suffix}", 160 << 20
    c.put("t", ts.full((nbytes,), 7, "uint8"))
    script = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()));"
        "from tensorsift_server.cli.main import main; main()"
    )
    line = [sys.executable, "-c", script, "get", "--all", "-o", path, "--server", c.address]
    status = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) << 10 < nbytes
    assert (saved(path)["t"] == 7).sum() == nbytes
    path.unlink()


def test_writes_during_the_download_neither_show_nor_restart_it(start, tmp_path, monkeypatch):
    c, path = start(None).client, tmp_path / "backup.safetensors"
    c.run(store={name: ts.full((ROWS, 1 << 20), 1, "uint8") for name in "ab"} | {"gone": [1]})

    def write():
        c.run(store={name: ts.scatter(c[name], [0, -1], 2) for name in "ab"} | {"new": [2]}, delete=["gone"])

    after_each(monkeypatch, snapshot, "_with_progress", write)
    snapshot.save(c, None, path)
    assert {name: int(array.max()) for name, array in saved(path).items()} == {"a": 1, "b": 1, "gone": 1}
    assert [handle.name for handle in c.list()] == ["a", "b", "new"]


@pytest.mark.parametrize("at_once", [1, 100], ids=["several-calls", "one-call"])
@pytest.mark.parametrize("change", ["update", "create", "delete"])
def test_a_commit_just_after_the_listing_is_saved_whole(start, tmp_path, monkeypatch, at_once, change):
    c, path = start(None).client, tmp_path / "backup.safetensors"
    c.run(store={"a": [1], "b": [1], "c": [1]})
    store = {"a": [2, 2], "b": [2]} | ({"d": [2]} if change == "create" else {})
    monkeypatch.setattr(snapshot, "MAX_ITEMS", at_once)
    after_each(monkeypatch, c, "list", lambda: c.run(store=store, delete=["c"] * (change == "delete")))
    snapshot.save(c, None, path)
    expected = store | ({} if change == "delete" else {"c": [1]})
    assert {name: array.tolist() for name, array in saved(path).items()} == expected


def test_a_commit_between_two_calls_starts_it_again(start, tmp_path, monkeypatch):
    c, path = start(None).client, tmp_path / "backup.safetensors"
    c.run(store={"a": [1], "b": [1]})
    monkeypatch.setattr(snapshot, "MAX_ITEMS", 1)
    after_each(monkeypatch, snapshot, "_with_progress", lambda: c.run(store={"a": [2], "b": [2]}))
    snapshot.save(c, None, path)
    assert {name: array.tolist() for name, array in saved(path).items()} == {"a": [2], "b": [2]}


@pytest.mark.parametrize(("length", "count"), [(128, 16_384), (1024, 4_915)])
def test_the_largest_batch_fits_one_call(start, tmp_path, full, length, count):
    names = [f"{number:0{length}}" for number in range(count + 1)]
    assert list(map(len, snapshot.batches(names))) == [count, 1]
    if full:
        server, path = start(None), tmp_path / "in.safetensors"
        safetensors.numpy.save_file({name: np.full((1,) * 32, int(name)) for name in names}, path)
        assert command(server, "put", path).stderr == ""
        assert command(server, "get", "--all", "-o", tmp_path / "out.safetensors").stderr == ""
        found = {name: array.item() for name, array in saved(tmp_path / "out.safetensors").items()}
        assert found == {name: int(name) for name in names}


def test_a_failure_leaves_the_older_backup(start, tmp_path, monkeypatch):
    server, path = start(None), tmp_path / "backup.safetensors"
    server.client.put("t", ts.full((4 * ROWS, 1 << 20), 1, "uint8"))
    path.write_text("older")
    error = command(server, "get", "--all", "-o", path, limits="ulimit -f 1000").stderr
    assert error == f"Error: cannot write {path}: File too large\n"
    after_each(monkeypatch, snapshot, "_with_progress", server.kill)
    with pytest.raises(ts.Unavailable):
        snapshot.save(server.client, None, path)
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "older")


def test_a_backup_of_several_calls_reads_a_busy_tensor_in_its_first(start, tmp_path, monkeypatch):
    c = start(None).client
    c.run(store={"a": [1], "b": [2], "z": [0]})
    monkeypatch.setattr(snapshot, "MAX_ITEMS", 1)
    after_each(monkeypatch, c, "list", *[lambda: c.put("z", ts.scatter(c["z"], [0], 1, reduce="add"))] * 99)
    snapshot.save(c, None, path := tmp_path / "backup.safetensors")
    assert {name: array.tolist() for name, array in saved(path).items()} == {"a": [1], "b": [2], "z": [2]}


def restored_elsewhere(start, server, path, flags):
    """A new server with the same flags and a backup of `server`, and what `put` said."""
    assert not command(server, "get", "--all", "-o", path).stderr
    done = command(new := start(None, *flags), "put", path)
    assert done.returncode == 0, done.stderr
    return new.client, done.stderr


def test_a_server_that_is_full_of_small_tensors_is_backed_up_and_restored(start, tmp_path, full):
    count, memory = (17_000, 40) if full else (4000, 8)
    server = start(None, *(flags := ("--memory", f"{memory}MiB")))
    for first in range(0, count, 200):
        server.client.run(store={f"user/{n}": np.full(4, n, "i4") for n in range(first, first + 200)})
    assert server.client.info().devices[0].memory_used > 0.7 * (memory << 20)
    c, said = restored_elsewhere(start, server, tmp_path / "backup.safetensors", flags)
    assert ("several" in said) == (count < 16_384)
    assert len(c.list()) == count
    assert c.get(f"user/{count - 1}").tolist() == [count - 1] * 4


def test_a_put_that_replaces_names_is_never_split_for_memory(start, tmp_path):
    server = start(None, "--memory", "8MiB")
    server.client.put("3999", [7])
    safetensors.numpy.save_file(
        {str(n): np.zeros(1) for n in range(4000)}, path := tmp_path / "many.safetensors"
    )
    assert "budget" in command(server, "put", path).stderr
    assert [(handle.name, handle.dtype) for handle in server.client.list()] == [("3999", np.int64)]


def test_tables_that_grew_to_fill_the_budget_are_restored_under_it(start, tmp_path):
    """A computed tensor of 69 or 66 MiB is charged 72 or 68."""
    server = start(None, *(flags := ("--memory", "139MiB")))
    c = server.client
    for name in "ab":
        c.put(name, ts.full((64, 1 << 20), 1, "uint8"))
    for name in "bbaaaaa":
        c.put(name, ts.concat([c[name], ts.full((1, 1 << 20), 2, "uint8")]))
    c, _ = restored_elsewhere(start, server, tmp_path / "backup.safetensors", flags)
    assert [handle.shape[0] for handle in c.list()] == [69, 66]
