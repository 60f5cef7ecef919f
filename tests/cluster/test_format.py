"""Every release opens the data folders of every earlier cluster, and a backup moves tensors between clusters.

format-1.tar.xz has three shards that crashed after a write was decided and before they committed it.
"""

import re
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tensorsift as ts
from tensorsift_server.cli import snapshot
from tensorsift_server.cli.bootstrap.load import load
from tensorsift_server.cli.files import find_tensors
from tests.cluster.simulated import SimulatedCluster
from tests.support.arrays import assert_same
from tests.support.servers import COMMAND

X = np.arange(6000, dtype="i2").reshape(-1, 2)


@pytest.fixture
def version_1(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path / "cluster"


def check_holds_the_archive(c):
    assert [(handle.name, handle.device) for handle in c.list()] == [
        ("short", "shards"),
        ("table", "shards"),
        ("whole", "cpu"),
    ]
    assert c.stat("table").expires.timestamp() == 4798559701.249195
    assert_same(c.get("table"), np.where(np.arange(3000)[:, None] % 1024, X, -1))
    assert_same(c.get("short"), X[:3])
    assert_same(c.get("whole"), X[:4])


def test_a_cluster_opens_format_1(version_1):
    with SimulatedCluster(3, version_1) as cluster:
        c = cluster.client
        check_holds_the_archive(c)
        c.put("table", ts.scatter(c["table"], [0, 1024], -1), etag="s-fc51a3c990c9661d6203cb68")
    with SimulatedCluster(3, version_1) as cluster:
        check_holds_the_archive(cluster.client)
    assert [path for path in version_1.rglob("*") if path.stat().st_mode & 0o077] == []


def test_a_sharded_name_follows_its_file(version_1, tmp_path):
    path = tmp_path / "model.safetensors"
    for rows in (X[:2000], X[1000:]):
        with SimulatedCluster(3) as source:
            source.client.put("loaded", rows, sharded=True)
            snapshot.save(source.client, None, path)
        with SimulatedCluster(3, version_1) as cluster:
            cluster.run_on_loop(load(cluster.gateway, find_tensors([path])))
            assert cluster.client.stat("loaded").device == "shards"
            assert_same(cluster.client.get("loaded"), rows)


def test_the_documented_way_to_change_the_count_of_shards(version_1, tmp_path):
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    script = re.search(r"## Changing the number of shards.*?```sh(.*?)```", page, re.DOTALL)[1]
    with SimulatedCluster(3, version_1) as old, SimulatedCluster(2) as new:
        script = script.replace("old:50051", old.address).replace("new:50051", new.address)
        subprocess.run(
            ["sh", "-ec", script.replace("tensorsift", " ".join(COMMAND))], cwd=tmp_path, check=True
        )
        check_holds_the_archive(new.client)
