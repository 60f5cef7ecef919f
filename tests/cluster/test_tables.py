"""Tables with `sharded=True`, on simulated shards."""

import itertools
import time

import pytest

import tensorsift as ts
from tests.cluster.simulated import SimulatedCluster
from tests.support.tables import EVERY_TYPE, command, every_row, rewrite_text, run_models


def sharded_parts(c):
    return {handle.name.split("/")[1] for handle in c.list() if handle.device == "shards"}


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_writers_each_see_their_own_rows(c, full, seed):
    run_models(c, seed, 600 if full else 50, writers=3, sharded=True)
    assert sharded_parts(c) == {"values", "valid", "hashes"}
    assert all(
        handle.device == "shards" for handle in c.list() if handle.name.split("/")[1] in sharded_parts(c)
    )


def test_requests_happen_once_while_shards_crash(tiny_blocks, tmp_path, full):
    with SimulatedCluster(3, tmp_path) as cluster, ts.connect(cluster.address, timeout=120) as client:
        shards = itertools.cycle(cluster.transports)

        def crash():
            time.sleep(1)
            cluster.run_on_loop(next(shards).crash())

        rows = every_row(run_models(client, 1, 300 if full else 30, writers=2, between=crash, sharded=True))
    with SimulatedCluster(3, tmp_path) as cluster:
        assert every_row(cluster.client.table("model 1")) == rows


def test_rewritten_text_takes_bounded_memory(c):
    assert rewrite_text(c, 30, sharded=True) < 250_000


@pytest.mark.parametrize("sharded", [True, False])
def test_a_restore_shards_only_the_parts_that_can_be(simulated, c, tmp_path, sharded):
    c.create_table("t", EVERY_TYPE, key="id", sharded=sharded)
    command(simulated, "get", "--all", "-o", tmp_path / "backup.safetensors")
    c.drop_table("t")
    command(simulated, "put", tmp_path / "backup.safetensors", *["--sharded"] * (not sharded))
    assert (c.table("t").device, sharded_parts(c)) == ("shards", {"values", "valid", "hashes"})
    assert every_row(c.table("t")) == EVERY_TYPE


def test_a_program_cannot_move_one_column_to_or_from_the_shards(c):
    plain, sharded = (
        c.create_table(str(own), {"id": [1], "n": [2]}, key="id", sharded=own)["n"] for own in (False, True)
    )
    for name, value, options in (plain.name, plain + 1, {"sharded": True}), (sharded.name, sharded[[0]], {}):
        with pytest.raises(ts.FailedPrecondition, match="belongs to table"):
            c.put(name, value, **options)
    c.put(sharded.name, sharded + 1)
    assert c.table("True").get(1)["n"] == [3]
