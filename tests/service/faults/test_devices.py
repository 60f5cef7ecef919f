"""Stored tensors and their devices, across restarts. `--backend ptx` or `gpu` puts them on a GPU."""

import numpy as np

import tensorsift as ts
from tensorsift._shared.dtypes import NAMES
from tests.service.faults.states import same_array, same_state, served
from tests.support.servers import wait_until


def store_every_kind(c, rng):
    """Store every dtype, and patches that take every path through recovery."""
    for dtype in NAMES:
        x = rng.integers(2 if dtype == "bool" else 100, size=(40, 6, 5)).astype(dtype)
        table = c.put(dtype, x)
        c.put(dtype, ts.scatter(table, [7, 0, 39], x[:3]))
        c.put(dtype, ts.scatter_nd(table, [[3, 2, 1], [9, 0, 4]], x[0, 0, :2]))
        c.put(dtype, ts.reshape(ts.concat([table, x[:2]]), (-1, 10)))
    c.run(store={"scalar": np.float32(-0.0), "empty": np.zeros((0, 3)), "名前/../a b": [np.nan]})
    c.put("from empty", np.zeros((0, 4), np.int16))
    c.put("from empty", ts.concat([c["from empty"], np.ones((2, 4), np.int16)]))
    c.put("scalar", c["scalar"], ttl=5000)
    wide = rng.integers(1 << 30, size=(5, 600_000), dtype=np.int32)  # A row is longer than STEP_BYTES.
    c.put("wide", wide)
    c.put("wide", ts.scatter(c["wide"], [0, 3], wide[1:3]))
    c.put("long", wide.reshape(-1, 600))
    c.put("long", ts.scatter(c["long"], np.arange(0, 3000, 3), wide[4].reshape(-1, 600)))


def test_every_kind_of_tensor_comes_back_on_its_device_or_another(serve, start, tmp_path, rng):
    server = serve("--data-dir", tmp_path)
    c = server.client
    assert c.info().durable
    table = c.put("checkpointed", np.zeros((64, 256)))
    (first_file,) = tmp_path.glob("tensors/*")
    for number in range(30):
        c.put("checkpointed", ts.scatter(table, [number], np.full((1, 256), number + 0.5)))
    wait_until(lambda: not first_file.exists())
    store_every_kind(c, rng)
    before = served(server)
    server.process.kill()
    server.process.wait()

    with start(tmp_path) as on_cpu:
        found = served(on_cpu)
        on_cpu.stop()
    assert found.keys() == before.keys()
    for name, (info, array) in found.items():
        assert (info.device, info.etag) == ("cpu", before[name].info.etag)
        assert same_array(array, before[name].array)

    assert same_state(served(serve("--data-dir", tmp_path, "--device", "cpu")), before)
