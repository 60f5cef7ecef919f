"""A mutated `--load` file is either loaded or refused by name."""

import asyncio
import collections
import contextlib
import io
import json
import random
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tensorsift as ts
from tensorsift_server.cli.bootstrap.load import load
from tensorsift_server.cli.files import SUFFIXES, find_tensors
from tensorsift_server.device.placement import DevicePool
from tensorsift_server.execute.executor import LocalExecutor
from tensorsift_server.store.journal import MemoryJournal
from tensorsift_server.store.store import Store
from tests.service.faults.forking import StartFailed
from tests.service.faults.fuzzing import EXTENTS, TEXT, corrupt

BUDGET = 64 << 20
X = np.arange(12, dtype="f4").reshape(3, 4)
ARRAYS = [X, X.T, X.astype(">i2"), X > 5, X[:0], X[1, 1], X.astype("u1").ravel()]
ODD = [None, True, -1, 1.5, 2**64, "", [], [[1]], {}]
NUMPY_DTYPES = [
    "<f2",
    ">f8",
    "|b1",
    ">u8",
    "<f16",
    "<c8",
    "|O",
    "|S0",
    "|V0",
    "<U0",
    "|V2",
    "<M8[s]",
    "bfloat16",
]
NUMPY_DTYPES += ["(2,)f4", "(0,)f4", "f4,f4", [("a", "<f4")], ("<f4", (3,)), "|V2147483647"]
SAFETENSORS_DTYPES = ["BOOL", "BF16", "F64", "U8", "I64", "F8_E4M3", "F4", "C64", "f32"]


def odd_shape(chooser):
    shape = chooser.choices([*EXTENTS, 4, 12, -1], k=chooser.randrange(4))
    return shape + [1] * chooser.choice([0, 0, 0, 32, 70])


def npy(chooser):
    array = np.asarray(chooser.choice(ARRAYS))
    header = np.lib.format.header_data_from_array_1_0(array)
    odd = {"descr": chooser.choice(NUMPY_DTYPES), "shape": tuple(odd_shape(chooser)), "fortran_order": True}
    for key in chooser.sample(list(odd), chooser.choice([0, 1, 1, 2])):
        header[key] = odd[key] if chooser.random() < 0.9 else chooser.choice(ODD)
    text, data = f"{header}\n".encode(), array.tobytes("A") * chooser.choice([1, 1, 1, 0, 2])
    return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text + data


def npz(chooser):
    """A .npz file whose members are mutated before they are packed, so that their CRCs still match."""
    file, methods = io.BytesIO(), [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]
    with zipfile.ZipFile(file, "w") as archive:
        for name in dict.fromkeys(["x", *chooser.sample(TEXT, chooser.randrange(2))]):
            member = npy(chooser) if chooser.random() < 0.8 else corrupt(chooser, npy(chooser))
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member, chooser.choice(methods))
    return file.getvalue()


def safetensors_file(chooser):
    whole = safetensors.numpy.save({name: np.array(chooser.choice(ARRAYS), order="C") for name in "xy"})
    end = 8 + int.from_bytes(whole[:8], "little")
    header, offsets = json.loads(whole[8:end]), chooser.choices([*EXTENTS, 48], k=2)
    odd = {"dtype": chooser.choice(SAFETENSORS_DTYPES), "shape": odd_shape(chooser), "data_offsets": offsets}
    for key in chooser.sample(list(odd), chooser.choice([0, 0, 1, 2])):
        header["x"][key] = odd[key] if chooser.random() < 0.9 else chooser.choice(ODD)
    if chooser.random() < 0.4:
        empty = {"dtype": "F32", "shape": [*odd_shape(chooser), 0], "data_offsets": [0, 0]}
        header[chooser.choice([*TEXT, "__metadata__", "\ud800"])] = empty
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + whole[end:]


def mutated_files(folder, suffix, count):
    chooser, path = random.Random(f"{suffix}{count}"), folder / f"mutated{suffix}"
    for _ in range(count):
        content = {".npy": npy, ".npz": npz, ".safetensors": safetensors_file}[suffix](chooser)
        path.write_bytes(corrupt(chooser, content) if chooser.random() < 0.4 else content)
        yield path


def check_refusal(path, message):
    assert path.name in message
    assert message.isprintable()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_loading_mutated_files(tmp_path, full, suffix):
    """Runs the server's loader in this process, which is far quicker than starting a server."""

    async def outcome(pool, path):
        with contextlib.closing(MemoryJournal()) as journal:
            try:
                await load(LocalExecutor(pool, Store(journal, pool.host.memory)), find_tensors([path]))
            except (ts.InvalidArgument, ts.ResourceExhausted) as error:
                check_refusal(path, str(error))
                return error.reason
        return "OK"

    async def outcomes(pool):
        paths = mutated_files(tmp_path, suffix, 5000 if full else 300)
        return collections.Counter([await outcome(pool, path) for path in paths])

    with contextlib.closing(DevicePool(["cpu"], BUDGET)) as pool:
        reasons = asyncio.run(outcomes(pool))
    print(dict(reasons))
    assert min(reasons["OK"], reasons["BAD_FILE"]) > reasons.total() / 20


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_server_serves_a_mutated_file_or_says_why_not(start, tmp_path, full, suffix):
    for path in mutated_files(tmp_path, suffix, 50 if full else 3):
        try:
            with start(None, "--memory", BUDGET, "--load", path) as server:
                for handle in server.client.list():
                    assert server.client.get(handle.name).shape == handle.shape
        except StartFailed as failure:
            check_refusal(path, str(failure).partition("Error: ")[2].removesuffix("\n"))
