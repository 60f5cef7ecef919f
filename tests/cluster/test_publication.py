"""Each step between a commit's sync and its publication fails in turn, on a shard and on the gateway."""

import contextlib

import numpy as np
import pytest

import tensorsift as ts
from tests.cluster.ledger import Ledger
from tests.cluster.simulated import SimulatedCluster
from tests.support.injection import STEPS, inject
from tests.support.servers import wait_until

pytestmark = pytest.mark.usefixtures("tiny_blocks")
POINTS = [("shard", f"store.{step}") for step in STEPS]
POINTS += [("gateway", f"store.{step}") for step in STEPS] + [("gateway", "_part_map.update")]


@pytest.mark.parametrize("is_healed", [True, False], ids=["healed", "restarted"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("side", "step"), POINTS)
def test_just_the_acknowledged_writes_are_left(tmp_path, side, step, when, is_healed):
    switch = tmp_path / "switch"
    with SimulatedCluster(3, tmp_path / "data") as cluster:
        c = cluster.client
        ledger = Ledger(c, 2)
        ledger.step(c)
        c.put("deleted", np.ones((6, 2)), sharded=True)
        executor = cluster.gateway if side == "gateway" else cluster.transports[1]._shard._participant
        inject(executor, step, when, switch)
        switch.touch()
        ledger.step(c, delete=["deleted"])
        wait_until(lambda: switch.stat().st_size)
        with contextlib.suppress(ts.Unavailable, ts.DeadlineExceeded):  # A read may fail, but is never stale.
            assert ledger.check(c, timeout=0.2) == 2
        if is_healed:
            switch.unlink()
            ledger.step(c)
            assert ledger.check(c) == 3
    switch.unlink(missing_ok=True)
    with SimulatedCluster(3, tmp_path / "data") as cluster:
        c = cluster.client
        assert ledger.check(c) == 2 + is_healed
        ledger.step(c)
        assert ledger.check(c) == 3 + is_healed
        assert "deleted" not in c
