"""The command line, and its handling of valid, unusual and damaged tensor files."""

import gzip
import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from ml_dtypes import bfloat16

import tensorsift as ts
from tensorsift_server.cli.files import find_tensors
from tests.support.arrays import DTYPES, any_bits, assert_same
from tests.support.servers import COMMAND

X = np.arange(12, dtype="f4").reshape(3, 4)


def command(*arguments, **env):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | env
    )


def output(*arguments, **env):
    done = command(*arguments, **env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def failure(*arguments, **env):
    done = command(*arguments, **env)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def raw_safetensors(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_load_reads_files_as_people_save_them(serve, tmp_path, rng):
    every = {f"h.0/{dtype}": any_bits(rng, dtype, (2, 3)) for dtype in DTYPES}
    every |= {"scalar": np.array(2.5, bfloat16), "empty": np.empty((0, 2), "i2")}
    (nested := tmp_path / "model" / "part").mkdir(parents=True)
    safetensors.numpy.save_file(every, nested / "weights.safetensors", {"format": "pt"})
    unaligned = {
        "x": {"dtype": "F32", "shape": [3, 4], "data_offsets": [1, 49]},
        "byte": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
    }
    (nested / "ODD.SAFETENSORS").write_bytes(raw_safetensors(unaligned, b"\7" + X.tobytes()))
    np.save(nested / "fortran v1.2.npy", np.asfortranarray(X))
    np.save(nested / "big-endian.npy", X.astype(">f4"))
    np.save(nested / "none.npy", X[:0])
    np.save(nested / "one.npy", X[1, 1])
    np.savez_compressed(tmp_path / "packed.npz", X.T, named=X)
    for ignored in ("._big-endian.npy", "config.json"):
        (nested / ignored).write_text("not a tensor")
    c = serve(
        "--load", tmp_path / "model", "--load", tmp_path / "packed.npz", "--load", nested / "one.npy"
    ).client
    expected = every | dict.fromkeys(["x", "fortran v1.2", "big-endian", "named"], X)
    expected |= {"byte": np.uint8(7), "none": X[:0], "one": X[1, 1], "arr_0": X.T}
    assert [handle.name for handle in c.list()] == sorted(expected)
    for name, array in expected.items():
        assert_same(c.get(name), array)


def saved(path, save=np.save, array=X):
    save(path, array)
    return path.read_bytes()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def one_tensor(**fields):
    return raw_safetensors({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | fields}, bytes(4))


DAMAGED = {
    "empty.npy": lambda path: b"",
    "cut.npy": lambda path: saved(path)[:-1],
    "huge.npy": lambda path: saved(path).replace(b"(3, 4), }" + b" " * 20, b"(3, 4" + b"0" * 20 + b"), }"),
    "objects.npy": lambda path: saved(path, array=np.array([print], object)),
    "pickle.npy": lambda path: pickle.dumps(X),
    "complex.npy": lambda path: saved(path, array=X * 1j),
    "text.npy": lambda path: saved(path, array=np.array(["a"])),
    "cut.npz": lambda path: saved(path, np.savez)[:-30],
    "flipped.npz": lambda path: flipped(saved(path, np.savez), 200),
    "objects.npz": lambda path: saved(path, np.savez, np.array([print], object)),
    "pointer.safetensors": lambda path: b"version https://git-lfs.github.com/spec/v1\n",
    "cut.safetensors": lambda path: one_tensor()[:-1],
    "long.safetensors": lambda path: one_tensor() + b"\0",
    "shape.safetensors": lambda path: one_tensor(shape=[2]),
    "float8.safetensors": lambda path: one_tensor(dtype="F8_E4M3", shape=[4]),
    "name.safetensors": lambda path: one_tensor().replace(b'"x": ', b'"\\n":'),
    "weights.pt": lambda path: b"PK",
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_refused_by_name(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(DAMAGED[name](path))
    with pytest.raises(ts.InvalidArgument, match=name):
        [tensor.read() for tensor in find_tensors([path]).values()]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda path: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda path: b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (lambda path: b'{"error": "Entry not found"}', "text"),
        (lambda path: gzip.compress(one_tensor()), "decompress"),
        (lambda path: pickle.dumps(X), "a pickle"),
        (lambda path: saved(path.with_name("x.npy")), "a .npy file; rename"),
        (lambda path: saved(path.with_name("x.npz"), np.savez), "a .npz file; rename"),
        (lambda path: b"", "empty"),
    ],
)
def test_a_file_that_does_not_match_its_suffix_is_identified(tmp_path, content, words):
    path = tmp_path / "model.safetensors"
    path.write_bytes(content(path))
    with pytest.raises(ts.InvalidArgument, match=f"it is .*{words}"):
        find_tensors([path])


def test_a_checkpoints_index_decides_which_files_belong(tmp_path):
    shard_of = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    for name, shard in [*shard_of.items(), ("a", "consolidated.safetensors")]:
        safetensors.numpy.save_file({name: X}, tmp_path / shard)
    (tmp_path / "optimizer.pt").touch()
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    reported = []
    found = find_tensors([tmp_path], report=reported.append)
    assert {name: tensor.path.name for name, tensor in found.items()} == shard_of
    assert ["consolidated" in reported[0], "optimizer.pt" in reported[1]] == [True, True]
    for change, words in [
        (lambda: safetensors.numpy.save_file({"c": X}, tmp_path / shard_of["b"]), "'b' in .* which lacks it"),
        ((tmp_path / shard_of["b"]).unlink, "names the shard .*00002-of-00002.safetensors, which is missing"),
        (index.unlink, "the shard .*00002-of-00002.safetensors is missing"),
    ]:
        change()
        with pytest.raises(ts.InvalidArgument, match=words):
            find_tensors([tmp_path])


def test_a_tensor_of_another_dtype_can_be_left_out(c, tmp_path):
    tensors = {
        "w[0]": {"dtype": "F8_E4M3", "shape": [4], "data_offsets": [0, 4]},
        "x": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
    }
    (tmp_path / "fp8.safetensors").write_bytes(raw_safetensors(tensors, bytes(8)))
    np.savez(tmp_path / "words.npz", words=["a"], ids=[1])
    put = "put", "--server", c.address
    advised = re.search(r"--skip (\S+),.*--only GLOB", failure(*put, tmp_path / "fp8.safetensors"))[1]
    assert (
        "left out 1 of 2"
        in command(*put, tmp_path / "fp8.safetensors", "--skip", *shlex.split(advised)).stderr
    )
    assert "'words'" in failure(*put, tmp_path / "words.npz")
    assert "matches no tensor" in failure(*put, tmp_path / "words.npz", "--only", "IDS")
    command(*put, tmp_path / "words.npz", "--only", "i*")
    assert [handle.name for handle in c.list()] == ["ids", "x"]


def test_an_archive_is_opened_once_for_all_its_arrays(tmp_path, monkeypatch):
    np.savez(tmp_path / "many.npz", *X.flat)
    monkeypatch.setattr(zipfile, "ZipFile", opened := mock.Mock(wraps=zipfile.ZipFile))
    assert [tensor.read() for tensor in find_tensors([tmp_path]).values()] == list(X.flat)
    assert opened.call_count == 1


def test_serve_says_in_one_line_why_it_cannot_start(server, tmp_path):
    for name in ("a.npz", "b.npz"):
        np.savez(tmp_path / name, twin=X)
    free = "--listen", "127.0.0.1:0"
    assert "'twin' is in both" in failure("serve", *free, "--load", tmp_path)
    assert "no file or folder" in failure("serve", *free, TENSORSIFT_LOAD=str(tmp_path / "absent"))
    assert "--no-auth" in failure("serve", "--listen", "0.0.0.0:0")
    assert "cannot use cuda:63: " in failure("serve", *free, "--device", "cuda:63")
    taken = command("serve", "--listen", server.address)
    assert taken.returncode == 1
    assert "in use" in taken.stderr.splitlines()[-1]


def test_put_ls_get_rm(c, tmp_path):
    at = {"TENSORSIFT_SERVER": c.address}
    np.save(tmp_path / "x.npy", X)
    assert output("put", tmp_path / "x.npy", "--name", "file", **at).split()[:2] == ["file", "float32"]
    half = c.run(c.put("half", ts.cast(X, "bfloat16")))
    assert [line.split()[:4] for line in output("ls", **at).splitlines()] == [
        ["file", "float32", "[3,", "4]"],
        ["half", "bfloat16", "[3,", "4]"],
    ]
    assert "in use" in output("info", **at)
    output("get", "file", "-o", tmp_path / "back.npy", **at)
    assert "use .safetensors" in failure("get", "half", "-o", tmp_path / "back.npy", **at)
    assert_same(np.load(tmp_path / "back.npy"), X)
    output("get", "file", "-o", tmp_path / "back.npz", **at)
    assert_same(np.load(tmp_path / "back.npz")["file"], X)
    assert failure("rm", "file", "absent", **at) == "Error: no tensor is named 'absent'"

    output("get", "--all", "-o", tmp_path / "backup.safetensors", **at)
    output("rm", "file", "half", **at)
    assert c.list() == []
    output("put", tmp_path / "backup.safetensors", **at)
    assert_same(c.get("file"), X)
    assert_same(c.get("half"), half)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "back.npy",
        "back.npz",
        "backup.safetensors",
        "x.npy",
    ]


def test_a_backup_is_one_snapshot_while_a_writer_runs(c, tmp_path):
    names = ["a", "b", "c"]
    c.run(store=dict.fromkeys(names, ts.full(1 << 20, 0, "int64")))
    path = tmp_path / "backup.safetensors"
    with subprocess.Popen([*COMMAND, "get", "--all", "-o", path, "--server", c.address]) as backup:
        while backup.poll() is None:
            c.run(store={name: ts.scatter(c[name], [0, -1], 1, reduce="add") for name in names})
    ends = {int(array[at]) for array in safetensors.numpy.load_file(path).values() for at in (0, -1)}
    assert len(ends) == 1
    assert ends != {0}


def test_an_unreachable_server(serve):
    gone = serve()
    gone.process.kill()
    assert failure("ls", "--server", gone.address).startswith(
        f"Error: cannot reach a server at {gone.address}"
    )


def test_a_client_command_does_not_import_numba(c):
    script = (
        "import atexit, sys; atexit.register(lambda: print('numba' in sys.modules));"
        "from tensorsift_server.cli.main import main; main()"
    )
    line = [sys.executable, "-c", script, "ls", "--server", c.address]
    assert subprocess.run(line, capture_output=True, text=True, check=True).stdout == "False\n"


def test_demo_leaves_only_tensors_that_expire(c):
    assert output("demo", "--server", c.address).endswith("results equal NumPy's.\n")
    assert {bool(handle.expires) for handle in c.list()} == {True}


def test_compile_names_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "TENSORSIFT_CACHE_DIR" in failure(
        "compile", "--device", "cpu", TENSORSIFT_CACHE_DIR=str(tmp_path / "file")
    )
