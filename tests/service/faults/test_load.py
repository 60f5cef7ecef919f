"""`serve --load` with a data folder, across restarts."""

import numpy as np
import pytest
import safetensors.numpy

import tensorsift as ts
from tests.service.faults.forking import StartFailed


@pytest.fixture
def restart(start, tmp_path):
    """A function that saves its tensors as the --load file, restarts the server, and returns a client."""
    running = []

    def restarted(*flags, **tensors):
        while running:
            running.pop().close()
        path = tmp_path / "model.safetensors"
        safetensors.numpy.save_file({name: np.array([value]) for name, value in tensors.items()}, path)
        running.append(start(tmp_path / "data", "--load", path, *flags))
        return running[0].client

    return restarted


def values(c):
    return {handle.name: c.run(handle).item() for handle in c.list()}


def test_a_name_follows_its_file_unless_it_has_been_written(restart):
    c = restart(follows=1, same=1, written=1, dropped=1)
    c.put("written", ts.scatter(c["written"], [0], 5))
    c.put("own", [6])
    etag = c.stat("same").etag
    c = restart(follows=2, same=1, written=1, new=2)
    assert values(c) == {"follows": 2, "same": 1, "written": 5, "dropped": 1, "own": 6, "new": 2}
    assert c.stat("same").etag == etag
    assert values(restart(follows=1))["follows"] == 1


@pytest.mark.parametrize(("side", "kept"), [("file", 2), ("stored", 5)])
def test_a_change_on_both_sides_is_refused_until_a_side_is_chosen(restart, side, kept):
    restart(both=1, other=1).put("both", [5])
    with pytest.raises(StartFailed, match=r"'both' changed both.*--load-conflict file"):
        restart(both=2, other=2)
    assert values(restart(both=1)) == {"both": 5, "other": 1}
    assert values(restart("--load-conflict", side, both=2, other=2)) == {"both": kept, "other": 2}
    assert values(restart(both=2, other=2))["both"] == kept


def test_a_file_that_catches_up_with_a_write_is_no_conflict(restart):
    restart(a=1).put("a", [2])
    assert values(restart(a=2)) == {"a": 2}
    assert values(restart(a=3)) == {"a": 3}


def test_a_deleted_name_stays_deleted_until_its_own_tensor_changes(restart):
    restart(deleted=1, other=1).delete("deleted")
    assert values(restart(deleted=1, other=2)) == {"other": 2}
    assert values(restart(deleted=2, other=2)) == {"deleted": 2, "other": 2}


def test_globs_choose_what_is_loaded(restart):
    assert values(restart("--only", "a*", "--skip", "*2", a1=1, a2=2, b=3)) == {"a1": 1}


def test_a_model_that_can_never_fit_is_refused_with_both_sizes(start, tmp_path):
    np.savez(path := tmp_path / "model.npz", **{name: np.zeros(1 << 20, "u1") for name in "abc"})
    with pytest.raises(StartFailed, match=r"need 3,145,728 bytes.*budget is 2,097,152.*never fit"):
        start(None, "--memory", "2MiB", "--load", path)


def test_a_new_model_needs_no_room_beside_the_old(start, tmp_path):
    for value in (1, 2):
        np.save(path := tmp_path / "weights.npy", np.full(12 << 20, value, "u1"))
        with start(tmp_path / "data", "--memory", "20MiB", "--load", path) as server:
            assert server.client.run(server.client["weights"][-1]) == value
