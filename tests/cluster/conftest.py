import pytest

from tensorsift_server.cluster import partitioning
from tests.cluster.simulated import SimulatedCluster


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Shrink a block to two rows, so that small tensors reach every simulated shard."""
    monkeypatch.setattr(partitioning, "BLOCK_ROWS", 2)


@pytest.fixture(scope="session")
def simulated():
    with SimulatedCluster(3) as cluster:
        yield cluster


@pytest.fixture
def c(simulated, tiny_blocks, caplog):
    """A client of three simulated shards, which hold no tensors."""
    yield simulated.client
    simulated.client.run(delete=[handle.name for handle in simulated.client.list()])
    assert not [record for record in caplog.get_records("call") if record.exc_info]
