"""Tables against a dict, on the backend under test. Other folders add kills and shards."""

import numpy as np
import pytest

from tests.support.servers import wait_until
from tests.support.tables import EVERY_TYPE, every_row, rewrite_text, run_models


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_writers_each_see_their_own_rows(c, full, seed):
    table = run_models(c, seed, 1500 if full else 60, writers=3)
    assert {handle.device for handle in c.list(table.name)} == {c.info().devices[0].name}


def test_every_type_comes_back_as_it_was_stored(c):
    table = c.create_table("t", EVERY_TYPE, key="id")
    assert every_row(table) == EVERY_TYPE
    assert table.delete(["a"]) == 1
    assert every_row(table) == {name: values[:0:-1] for name, values in EVERY_TYPE.items()}


def test_text_that_is_rewritten_a_thousand_times_takes_bounded_memory(c, server):
    before = server.used_bytes()
    assert rewrite_text(c, 1000) < 250_000
    assert server.used_bytes() < before + 1_000_000


@pytest.mark.parametrize("how", ["deleted", "shortened"])
def test_text_that_is_gone_gives_its_memory_back(c, how):
    table = c.create_table("t", {"id": np.arange(100), "text": ["x" * 10_000] * 99 + ["last"]}, key="id")
    table.upsert({"id": [100], "text": ["new"]})
    table.delete(np.arange(99)) if how == "deleted" else table.upsert(
        {"id": np.arange(99), "text": [""] * 99}
    )
    wait_until(lambda: c.table("t")._info.stored_bytes < 10_000)
    assert table.get([100, 99])["text"] == ["new", "last"]
