"""Tables through kills, backups and `--load`, and the formats that every release must open.

tables-1.tar.xz has a killed server's folder, and a backup of it. Never regenerate it; add one for each
format.
"""

import contextlib
import datetime
import sqlite3
import tarfile
import time
from pathlib import Path

import pytest

import tensorsift as ts
from tensorsift_server.tables.layout import FORMAT
from tests.service.faults.forking import StartFailed
from tests.support.tables import EVERY_TYPE, command, every_row, run_models


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("power_loss", [False, True], ids=["kill", "power-loss"])
def test_requests_happen_once_through_kills(start, full, rng, request, tmp_path, power_loss):
    """The SDK repeats what a kill cuts off, so the models expect every reply to be that of one attempt."""
    storage = request.getfixturevalue("disk") if power_loss else tmp_path / "data"
    servers = [start(storage)]

    def kill():
        time.sleep(rng.uniform(0.3, 0.6))
        servers[-1].close()
        if power_loss:
            storage.lose_power(rng)
        servers.append(start(storage, "--listen", servers[0].address))

    with ts.connect(servers[0].address, timeout=120) as client:
        run_models(client, int(power_loss), 1000 if full else 35, writers=3, between=kill)
    assert len(servers) > 2


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("source", ["folder", "backup"])
def test_every_format_opens(start, tmp_path, source, version):
    with tarfile.open(Path(__file__).with_name(f"tables-{version}.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    server = start(tmp_path / "data" if source == "folder" else None)
    if source == "backup":
        command(server, "put", tmp_path / "backup.safetensors")
    c = server.client
    docs, numbers = c.table("team/docs"), c.table("numbers")
    assert every_row(docs) == {
        "id": ["a", "日本"],
        "title": ["new", None],
        "vec": [[1, 0], [3, 4]],
        "tags": [["x", ""], None],
        "refs": [[], [2**64 - 1, 0]],
        "seen": [datetime.datetime(2024, 3, 31, 7, 30), None],
        "day": [datetime.date(1969, 12, 31)] * 2,
        "late": [None, "first"],
        "nothing": [None, None],
        "empty": [[], []],
    }
    assert [str(docs.columns[name]) for name in ("vec", "seen")] == ["bfloat16[2]", "timestamp[us, +02:00]"]
    assert docs.search([0, 1], where="'x' in tags and title == 'new'")["id"] == ["a"]
    assert docs.upsert({"id": ["日本"], "title": ["more"], "nothing": [1]}) == (0, 1)
    assert docs.get(["日本", "a"])["title"] == ["more", "new"]
    assert every_row(numbers) == {"key": [7], "grid": [[[1, 2], [3, 4]]], "fine": [1]}


@pytest.mark.parametrize("part", ["values/id", "values/n", "text", ".tensorsift-table"])
def test_a_damaged_table_is_never_overwritten_and_can_be_dropped(start, tmp_path, part):
    with start(tmp_path) as server:
        server.client.create_table("t", {"id": [1], "n": [2], "s": ["x"]}, key="id")
        server.stop()
    with contextlib.closing(sqlite3.connect(tmp_path / "catalogue.db")) as db, db:
        db.execute("UPDATE tensors SET record = x'00' WHERE name = ?", (f"t/{part}",))
    c = start(tmp_path).client
    with pytest.raises(ts.DataLoss, match=f"'t/{part}' is damaged"):
        c.table("t").upsert({"id": [5], "n": [6], "s": ["y"]})
    c.drop_table("t")
    assert c.list() == []


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_backup_restores_a_table_over_whatever_it_has_become(start, tmp_path, suffix):
    server, backup = start(None), tmp_path / f"backup{suffix}"
    table = server.client.create_table("t", EVERY_TYPE, key="id")
    server.client.put("t0", 1)
    command(server, "get", "--all", "-o", backup)
    table.upsert({"id": ["a"], "grid": [None], "nothing": ["text"]})
    assert "the call must also write" in command(server, "put", backup, "--skip", "t/text", status=1)
    command(server, "put", backup)
    assert every_row(table) == EVERY_TYPE
    assert every_row(start(None, "--load", backup, "--read-only").client.table("t")) == EVERY_TYPE


def test_a_loaded_table_follows_its_file_as_a_whole(start, tmp_path):
    source, backup = start(None), tmp_path / "backup.safetensors"

    def restart(*flags, **rows):
        if rows:
            source.client.run(delete=[handle.name for handle in source.client.list()])
            source.client.create_table("t", rows, key="id")
            command(source, "get", "--all", "-o", backup)
        return start(tmp_path / "data", "--load", backup, *flags)

    with restart(id=[1], a=[None], b=[1]) as server:
        assert every_row(server.client.table("t")) == {"id": [1], "a": [None], "b": [1]}
    with restart(id=[1], a=[2], b=[1]) as server:
        assert server.client.table("t").upsert({"id": [1], "b": [5]}) == (0, 1)
    with restart() as server:
        assert every_row(server.client.table("t")) == {"id": [1], "a": [2], "b": [5]}
    with pytest.raises(StartFailed, match="changed both on the server and in the --load files"):
        restart(id=[1], a=[3], b=[1])
    with restart("--load-conflict", "file") as server:
        assert every_row(server.client.table("t")) == {"id": [1], "a": [3], "b": [1]}
        server.client.drop_table("t")
    assert restart().client.list() == []
