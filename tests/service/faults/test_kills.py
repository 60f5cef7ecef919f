"""Servers are killed at random moments, while several clients commit and checkpoints run."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.service.faults.states import Ledger, served


def write_until_killed(ledger, server, acknowledged):
    try:
        while True:
            ledger.step(server)
            acknowledged.release()
    except grpc.RpcError as failure:
        return failure.code()


def check_restart(server, ledgers):
    """Assert that every acknowledged step survived and none in part. Returns how many unanswered did."""
    found = served(server)
    unanswered = sum(ledger.check(found, may_have_pending=True) for ledger in ledgers)
    for ledger in ledgers:
        if ledger.last:
            request, reply = ledger.last
            assert server.stub.Run(request) == reply
        if ledger.pending:  # Whether or not it was committed, it must now have happened once.
            ledger.send(server)
    return unanswered


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("power_loss", [False, True], ids=["kill", "power-loss"])
def test_every_acknowledged_write_survives_and_no_partial_one(
    start, full, rng, request, tmp_path, power_loss
):
    storage = request.getfixturevalue("disk") if power_loss else tmp_path / "data"
    files = (storage.path if power_loss else storage) / "tensors"
    # The last table's updates are files, and every fifth or so starts a checkpoint of several steps.
    ledgers = [Ledger("a/", 1), Ledger("b/", 2, rows=50), Ledger("c/", 3, rows=9000, updated=2100)]
    kills, unanswered, half_written = 200 if full else 8, 0, 0
    with ThreadPoolExecutor(len(ledgers)) as writers:
        for _ in range(kills):
            before, acknowledged = set(files.glob("*")), threading.Semaphore(0)
            with start(storage) as server:
                half_written += bool(before - set(files.glob("*")))
                unanswered += check_restart(server, ledgers)
                ends = [
                    writers.submit(write_until_killed, ledger, server, acknowledged) for ledger in ledgers
                ]
                try:
                    for _ in range(rng.integers(1, 24)):
                        assert acknowledged.acquire(timeout=120)
                    time.sleep(rng.uniform(0, 0.005))
                finally:
                    server.kill()
                assert {end.result() for end in ends} == {grpc.StatusCode.UNAVAILABLE}
            # Some kills leave the power on, so that what they left unsynced can be lost later.
            if power_loss and (draw := rng.random()) < 0.8:
                storage.lose_power(rng if draw < 0.4 else None)
    with start(storage) as server:
        check_restart(server, ledgers)
        found = served(server)
    assert not any(ledger.check(found) for ledger in ledgers)
    print(f"{kills} kills: {unanswered} replies lost, {half_written} starts removed a stray file")
