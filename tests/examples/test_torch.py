"""`tensorsift.torch`, against PyTorch's own modules and sparse optimisers."""

import copy
import dataclasses
import gc
import multiprocessing
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tensorsift as ts
from tensorsift.torch import SGD, Adagrad, Adam, Embedding, EmbeddingBag, as_tensor
from tensorsift_server.cluster import partitioning
from tests.cluster.simulated import SimulatedCluster
from tests.support.metrics import growth
from tests.support.servers import Server

ROWS, WIDTH = 50, 8
OPTIMIZERS = [
    SGD(0.05),
    Adagrad(0.1),
    Adagrad(0.1, lr_decay=0.1, initial_accumulator_value=0.5, eps=1e-3),
    Adam(0.05),
    Adam(0.05, (0.0, 0.5), 1e-3),
]
PEERS = {SGD: torch.optim.SGD, Adagrad: torch.optim.Adagrad, Adam: torch.optim.SparseAdam}
#: Raw ids for the rows, which differ only in their high bits. Half are negative.
KEYS = (torch.arange(ROWS) - ROWS // 2) << 57

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", "--metrics-listen", "127.0.0.1:0") as started:
        yield started
        started.check_log()


@pytest.fixture
def c(server):
    torch.manual_seed(0)
    yield server.client
    server.client.run(delete=[handle.name for handle in server.client.list()])


def peer_of(optimizer, module):
    return PEERS[type(optimizer)](module.parameters(), **dataclasses.asdict(optimizer))


def rows_of(module):
    return module.download()[1]


def ones(rows):
    return rows.fill_(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("keyed", [False, True], ids=["numbered", "keyed"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=str)
def test_training_matches_pytorch(c, optimizer, keyed, dtype):
    """The table is used twice in each pass, with repeated ids, beside a dense layer."""
    local = torch.nn.Embedding(ROWS, WIDTH, padding_idx=3, sparse=True, dtype=dtype)
    ids = KEYS if keyed else torch.arange(ROWS)
    options = {"keys": ids if keyed else None, "optimizer": copy.copy(optimizer), "padding_idx": int(ids[3])}
    remote = Embedding.from_pretrained(c, "t", local.weight, **options)
    peer, layer = peer_of(optimizer, local), torch.nn.Linear(WIDTH, WIDTH, dtype=dtype)
    for step in range(30):
        if step == 20:
            remote.optimizer.lr = peer.param_groups[0]["lr"] = 0.01
        first, second = torch.randint(ROWS, (2, 4, 5))
        peer.zero_grad()
        (layer(local(first)) - local(second)).square().mean(-1).sum().backward()
        peer.step()
        (layer(remote(ids[first])) - remote(ids[second])).square().mean(-1).sum().backward()
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    assert_close(rows_of(remote), local.weight.detach(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("keyed", [False, True], ids=["numbered", "keyed"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS[:4], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_bags_match_pytorch_in_training_and_on_the_server(c, mode, optimizer, keyed):
    options = {"mode": "sum" if mode == "weighted" else mode, "include_last_offset": keyed}
    local = torch.nn.EmbeddingBag(ROWS, WIDTH, padding_idx=7, dtype=torch.float64, **options)
    ids, peer = KEYS if keyed else torch.arange(ROWS), peer_of(optimizer, local)
    options |= {"keys": ids if keyed else None, "optimizer": optimizer, "padding_idx": int(ids[7])}
    remote = EmbeddingBag.from_pretrained(c, "t", local.weight, **options)
    offsets = torch.tensor([0, 3, 3, 10, 30] if keyed else [0, 3, 3, 10])
    for _ in range(8):
        rows, target = torch.randint(ROWS, (30,)), torch.randn(4, WIDTH)
        weights = torch.rand(30, dtype=torch.float64, requires_grad=True)
        weights = (weights, weights.detach().requires_grad_()) if mode == "weighted" else (None, None)
        expected = local(rows, offsets, weights[0])
        with torch.no_grad():
            assert_close(remote.eval()(ids[rows], offsets, weights[1]), expected)
        assert_close(pooled := remote.train()(ids[rows], offsets, weights[1]), expected)
        peer.zero_grad()
        for output in expected, pooled:
            (output - target).square().sum().backward()
        used = rows[rows != 7].unique()  # PyTorch has no sparse gradient for "max".
        local.weight.grad = torch.sparse_coo_tensor(used[None], local.weight.grad[used], (ROWS, WIDTH))
        peer.step()
        if mode == "weighted":
            assert_close(weights[1].grad, weights[0].grad)
    assert_close(rows_of(remote), local.weight.detach())
    matrix = torch.randint(ROWS, (3, 4))
    assert_close(remote(ids[matrix]), local(matrix))


@pytest.mark.parametrize("optimizer", [SGD(), Adagrad(), Adam()], ids=str)
def test_a_backward_pass_is_one_call_that_writes_in_place(server, c, optimizer):
    module = Embedding(c, "t", embedding_dim=WIDTH, keyed=True, optimizer=optimizer)
    module(torch.arange(5000))
    loss = module(KEYS).sum() + checkpoint(module, KEYS[:3], use_reentrant=False).square().sum()
    counted = growth(server, loss.backward)
    assert counted("tensorsift_optimisations_total", name="commit.in_place") >= 1 + len(optimizer.moments)
    assert [c.get(own.name) for own in c.list() if own.name.endswith("step")] == [1] * bool(optimizer.moments)
    appended = growth(server, lambda: module(torch.tensor([-5])))
    assert appended("tensorsift_optimisations_total", name="commit.append_in_place") == 2 + len(
        optimizer.moments
    )


def test_keyed_rows_are_created_on_first_use_in_training(c):
    module = Embedding(c, "t", embedding_dim=2, keyed=True, optimizer=SGD(1), padding_idx=0, init=ones)
    largest = torch.tensor([2**64 - 1, 2**63 - 1, 0, 2**64 - 1], dtype=torch.uint64)
    assert not module.eval()(largest).any()
    assert module.num_embeddings == 0
    (found := module.train()(largest)).sum().backward()
    assert found[:, 0].tolist() == [1, 1, 0, 1]
    module.eval()(torch.tensor([-1, 12])).sum().backward()
    assert [part.tolist() for part in module.download()] == [[-1, 2**63 - 1], [[-2, -2], [0, 0]]]
    bags, ids = EmbeddingBag(c, "t", optimizer=SGD()).eval(), torch.tensor([[-1, 12], [12, 13]])
    for is_enabled in True, False:
        with torch.set_grad_enabled(is_enabled):
            assert bags(ids).tolist() == [[-2, -2], [0, 0]]


def train(module, worker):
    for step in range(100):
        module(torch.tensor([0, 1 + step, 1 + step // 2, -1 - worker]) << 40).sum().backward()


@pytest.mark.parametrize("optimizer", [SGD(1), Adagrad(), Adam()], ids=str)
def test_two_processes_lose_no_update(c, optimizer):
    """They get the module by pickle, and race to create the same rows."""
    module = Embedding(c, "t", embedding_dim=2, keyed=True, optimizer=optimizer, init=torch.nn.init.zeros_)
    with multiprocessing.get_context("spawn").Pool(2) as workers:
        workers.starmap(train, [(module, 0), (module, 1)], chunksize=1)
    ids, rows = module.download()
    assert sorted((ids >> 40).tolist()) == list(range(-2, 101))
    if isinstance(optimizer, SGD):
        uses = torch.tensor([100, 100, 200, *[6] * 50, *[2] * 50])
        assert rows[ids.argsort(), 0].tolist() == (-uses).tolist()
        return
    assert c.get(f"t/{type(optimizer).__name__.lower()}/step") == 200
    local = torch.nn.Embedding.from_pretrained(torch.zeros(1, 2), freeze=False, sparse=True)
    peer = peer_of(optimizer, local)
    for _ in range(200):
        peer.zero_grad()
        local(torch.tensor([0])).sum().backward()
        peer.step()
    assert_close(rows[ids == 0], local.weight.detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_tables_sum_their_gradients_and_keep_their_state_in_float32(c, dtype):
    module = Embedding(c, "t", ROWS, WIDTH, optimizer=Adagrad(0.5), dtype=dtype, init=ones)
    (found := module(torch.zeros(3001, dtype=torch.int32))).sum().backward()
    assert c.get("t/adagrad/sum")[0, 0] == 3001**2
    assert (found.dtype, rows_of(module)[:2, 0].tolist()) == (dtype, [0.5, 1])
    pooled = EmbeddingBag(c, "t", optimizer=None)(torch.tensor([[0, 1]]))
    assert_close(pooled, torch.full((1, WIDTH), 0.75, dtype=dtype))
    assert_close(as_tensor(c.run(c["t"][0, 0])), torch.tensor(0.5, dtype=dtype))


def test_a_model_pickles_and_copies_without_its_table(c):
    model = torch.nn.Sequential(
        Embedding(c, "t", 10_000, WIDTH, optimizer=SGD(1), init=ones), torch.nn.ReLU()
    )
    graph = model(torch.tensor([0]))
    data = pickle.dumps(model)
    assert len(data) < 3000
    for other in pickle.loads(data), copy.deepcopy(model):
        other(torch.tensor([1])).sum().div(4).backward()
    del model
    gc.collect()
    graph.sum().backward()
    assert c.get("t")[:3, 0].tolist() == [0, 0.5, 1]


def test_a_new_table_starts_as_pytorchs_does_and_an_existing_one_is_kept(c):
    module = Embedding(c, "t", ROWS, WIDTH, optimizer=None, padding_idx=-1)
    torch.manual_seed(0)
    expected = torch.nn.Embedding(ROWS, WIDTH, padding_idx=-1).weight.detach()
    assert torch.equal(rows_of(Embedding(c, "t", ROWS, WIDTH, optimizer=None)), expected)
    assert not module(torch.tensor(1)).requires_grad
    assert not list(module.parameters())
    assert module(torch.empty(0, 3, dtype=torch.int64)).shape == (0, 3, WIDTH)


def test_state_follows_a_table_that_grows_is_replaced_or_is_deleted(c):
    c.put("t/notes", [1])
    module = Embedding(c, "t", embedding_dim=2, keyed=True, optimizer=Adam())
    for count, module.optimizer in enumerate([SGD(), Adagrad(), Adam()], 1):
        module(torch.arange(10 * count)).sum().backward()
    assert c.stat("t/adam/exp_avg").shape == (30, 2)
    with pytest.raises(ts.Conflict):
        Embedding.from_pretrained(c, "t", torch.ones(3, 2))
    module = Embedding.from_pretrained(c, "t", torch.ones(3, 2), optimizer=Adagrad(), overwrite=True)
    assert [own.name for own in c.list()] == ["t", "t/adagrad/step", "t/adagrad/sum", "t/notes"]
    assert (module.keyed, c.get("t/adagrad/step")) == (False, 0)
    module.delete()
    assert [own.name for own in c.list()] == ["t/notes"]


def test_a_pass_that_fails_or_asks_for_other_gradients_changes_nothing(c):
    module = Embedding(c, "t", 3, 2, optimizer=SGD(1), init=ones)
    (failing := module(torch.tensor([0]))).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (loss := failing.sum() + module(torch.tensor([1])).sum()).backward()
    with pytest.raises(ts.InvalidArgument, match="gradient of id 1 is not finite"):
        (module(torch.tensor([0, 1])) / torch.tensor([[1], [0]])).sum().backward()
    scale = torch.ones((), requires_grad=True)
    assert torch.autograd.grad((module(torch.tensor([1])) * scale).sum(), scale)[0] == 2
    module(torch.tensor([2])).sum().backward()
    assert loss.requires_grad
    assert rows_of(module)[:, 0].tolist() == [1, 1, 0]


ONE = torch.tensor([1])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c, _: Embedding(c, "t", 4, 2, optimizer=None), "num_embeddings is 4, but for 't' it is 3"),
        (lambda c, _: Embedding(c, "t", embedding_dim=5, optimizer=None), "embedding_dim is 5"),
        (lambda c, _: Embedding(c, "t", keyed=True, optimizer=None), "keyed is True"),
        (lambda c, _: Embedding(c, "t", dtype=torch.half, optimizer=None), "dtype is float16"),
        (lambda c, _: Embedding(c, "u", 3, 2, dtype=torch.int8, optimizer=None), "a float dtype"),
        (lambda c, _: Embedding(c, "u", -3, 2, optimizer=None), "num_embeddings is -3"),
        (lambda c, _: Embedding(c, "u", 3, 2, keyed=True, optimizer=None), "None for a keyed table"),
        (lambda c, _: Embedding(c, "u", 3, 2, padding_idx=3, optimizer=None), "padding_idx is 3"),
        (lambda c, _: Embedding(c, "u", 3, 2, optimizer=torch.optim.SGD), "of tensorsift.torch"),
        (lambda c, _: Embedding.from_pretrained(c, "u", torch.ones(2, 2), keys=ONE.repeat(2)), "distinct id"),
        (lambda c, _: Embedding.from_pretrained(c, "u", torch.ones(2)), "a float matrix"),
        (
            lambda c, _: Embedding.from_pretrained(c, "t", torch.ones(2, 2), overwrite=True, padding_idx=2),
            "is 2",
        ),
        (lambda c, _: EmbeddingBag(c, "t", mode="min", optimizer=None), "mode is 'min'"),
        (lambda *_: Adam(betas=(0.9, 1)), "betas is"),
        (lambda *_: SGD(-1), "lr is -1"),
        (lambda _, bags: bags(ONE.float(), ONE - 1), "an integer dtype"),
        (lambda _, bags: bags([1], ONE - 1), "a tensor of integers"),
        (lambda _, bags: bags(-ONE, ONE - 1), "negative index -1"),
        (lambda _, bags: bags(3 * ONE, ONE - 1), "3"),
        (lambda _, bags: bags(ONE), "a vector with offsets"),
        (lambda _, bags: bags(ONE, ONE), "start at 0"),
        (lambda _, bags: bags(ONE, torch.tensor([0, 2])), "stay within"),
        (lambda _, bags: bags(ONE, ONE - 1, ONE.float()), 'needs mode="sum"'),
    ],
)
def test_bad_arguments_name_their_cause_and_change_nothing(c, action, message):
    bags = EmbeddingBag(c, "t", 3, 2, optimizer=SGD())
    before = [(own.name, own.etag) for own in c.list()]
    with pytest.raises(ts.InvalidArgument, match=message):
        action(c, bags)
    assert [(own.name, own.etag) for own in c.list()] == before


def test_a_sharded_table_trains_as_a_whole_one_does(monkeypatch):
    monkeypatch.setattr(partitioning, "BLOCK_ROWS", 2)
    with SimulatedCluster(2) as cluster:
        c = cluster.client
        c.put("sharded", np.empty((0, WIDTH), np.float32), sharded=True)
        c.put("sharded/keys", np.int64([]), sharded=True)
        options = {"embedding_dim": WIDTH, "keyed": True, "optimizer": Adam(), "init": ones}
        modules = [Embedding(c, name, **options) for name in ("sharded", "whole")]
        for ids in KEYS[torch.randint(ROWS, (5, 20))]:
            for module in modules:
                module(ids).square().sum().backward()
        assert c.stat("sharded/adam/exp_avg").device == "shards"
        assert torch.equal(*map(rows_of, modules))


def test_the_manuals_example(c):
    page = Path(__file__).parents[2] / "docs" / "torch.md"
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names := {"c": c})
    assert (names["ids"].tolist(), c.get("users/adagrad/step")) == ([-77, 2**62 + 5], 1)


def test_the_sdk_does_not_import_torch():
    script = "import sys, tensorsift, tensorsift.aio; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
