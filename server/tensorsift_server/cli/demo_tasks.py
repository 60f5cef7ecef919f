"""The demo's tasks. Each runs ops on the server, and returns their results, NumPy's and a summary.

The demo prints a task's docstring as its title.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tensorsift as ts

TTL_SECONDS = 600  # The demo's tensors expire, so that they do not stay on a shared server.
#: A table cannot expire, so each run has its own, which it drops as it ends.
TABLE = f"demo/catalogue-{secrets.token_hex(4)}"
PRODUCT_WORDS = (
    ("plain", "striped", "quilted", "hooded", "cropped", "long", "slim", "padded", "vintage", "light"),
    ("red", "navy", "green", "black", "white", "grey", "yellow", "pink", "brown", "teal"),
    ("wool", "cotton", "linen", "silk", "denim", "leather", "fleece", "velvet"),
    ("scarf", "jacket", "shirt", "coat", "dress", "cardigan", "vest", "skirt", "cap", "sweater"),
)


class Outcome(NamedTuple):
    got: Any
    expected: Any
    summary: str


def _put(c: ts.Client, name: str, array: Any) -> ts.Handle:
    return c.put(f"demo/{name}", array, ttl=TTL_SECONDS)


def next_tokens(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """topk: the likeliest next tokens for 64 prompts, from a vocabulary of 50,257"""
    logits = rng.standard_normal((64, 50257), np.float32)
    _, tokens = c.run(ts.topk(_put(c, "logits", logits), 5))
    expected = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    return Outcome(tokens, expected, f"prompt 0 continues with one of {tokens[0].tolist()}")


def hot_sensors(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """cond_take: the readings above 95 °C, among a million"""
    readings = rng.normal(60, 8, 1_000_000).astype(np.float32)
    stored = _put(c, "readings", readings)
    values, sensors = c.run(ts.cond_take(stored, stored > 95))
    hot = np.flatnonzero(readings > 95)
    return Outcome(
        (values, sensors),
        (readings[hot], hot),
        f"{len(values)} found; sensor {sensors[0]} reads {values[0]:.1f}",
    )


def graph_edges(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """nonzero: the edges of a graph, from its 1,000 by 1,000 adjacency matrix"""
    adjacency = rng.random((1000, 1000)) < 0.002
    edges = c.run(ts.nonzero(_put(c, "adjacency", adjacency)))
    return Outcome(
        edges, np.nonzero(adjacency), f"{edges.shape[1]} edges, the first from {edges[0, 0]} to {edges[1, 0]}"
    )


def causal_mask(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """where, where_grad: hide the future from 12 attention heads, and send the gradient back"""
    scores, grad = rng.standard_normal((2, 12, 64, 64), np.float32)
    past = np.tri(64, dtype=bool)
    masked, dx = c.run(ts.where(past, scores, -np.inf), ts.where_grad(past, grad, scores.shape, ())[0])
    expected = np.where(past, scores, -np.inf), np.where(past, grad, 0)
    return Outcome((masked, dx), expected, f"token 1 sees {np.isfinite(masked[0, 1]).sum()} of 64 tokens")


def embeddings(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """gather, embedding_bag: look up a sentence in an embedding table, and average it"""
    table, words = rng.integers(-8, 8, (50_000, 64)).astype(np.float32), np.array([464, 3290, 318, 922])
    stored = _put(c, "embeddings", table)
    rows, mean = c.run(ts.gather(stored, words), ts.embedding_bag(stored, words, [0], mode="mean"))
    expected = table[words], table[words].mean(0, keepdims=True)
    return Outcome(
        (rows, mean), expected, f"{rows.nbytes + mean.nbytes:,} of {table.nbytes:,} bytes came back"
    )


def keypoints(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """gather_nd: the colours at three keypoints of an image"""
    image, points = (
        rng.integers(0, 256, (480, 640, 3), np.uint8),
        np.array([[120, 300], [122, 340], [160, 321]]),
    )
    colours = c.run(ts.gather_nd(_put(c, "image", image), points))
    return Outcome(colours, image[tuple(points.T)], ", ".join(f"#{bytes(rgb).hex()}" for rgb in colours))


def label_losses(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """gather_elements: the log-probability that a classifier gave to each true label"""
    logs, labels = np.log(rng.dirichlet(np.ones(10), 256)).astype(np.float32), rng.integers(0, 10, (256, 1))
    picked = c.run(ts.gather_elements(logs, labels, axis=1))
    return Outcome(picked, np.take_along_axis(logs, labels, 1), f"the cross-entropy is {-picked.mean():.2f}")


def page_views(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """scatter: count 1,000 page views into a table on the server, in place"""
    counts, pages = _put(c, "views", np.zeros(100_000, np.int64)), rng.zipf(2, 1000) % 100_000
    totals = c.run(c.put(counts.name, ts.scatter(counts, pages, 1, reduce="add")))
    return Outcome(totals, np.bincount(pages, minlength=100_000), f"page 1 has {totals[1]} views")


def similar_products(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """score, topk, gather: the prices of the nearest products from 2020 on, in one round trip"""
    vectors = rng.integers(-50, 50, (100_000, 32)).astype(np.float32)
    years, prices = rng.integers(2000, 2027, 100_000), rng.integers(5, 500, 100_000)
    distances = ts.score(_put(c, "products", vectors), vectors[7], metric="l2")
    _, nearest = ts.topk(distances, 3, largest=False, mask=_put(c, "years", years) >= 2020)
    found = c.run(nearest, ts.gather(_put(c, "prices", prices), nearest))
    best = np.argsort(np.where(years >= 2020, ((vectors - vectors[7]) ** 2).sum(1), np.inf), kind="stable")[
        :3
    ]
    return Outcome(found, (best, prices[best]), f"products {found[0].tolist()} cost {found[1].tolist()}")


def order_totals(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """index_of, *, sum: the totals of 100 orders, from the prices of 100,000 products that have 64-bit ids"""
    ids, cents = rng.permutation(100_000) << 40, rng.integers(100, 10_000, 100_000)
    rows, counts = rng.integers(100_000, size=(100, 5)), rng.integers(1, 4, (100, 5))
    prices = ts.gather(_put(c, "cents", cents), ts.index_of(_put(c, "ids", ids), ids[rows]))
    totals = c.run(ts.sum(prices * counts, axis=1))
    return Outcome(totals, (cents[rows] * counts).sum(1), f"order 0 comes to {totals[0] / 100:.2f}")


def catalogue(c: ts.Client, rng: np.random.Generator) -> Outcome:
    """tables: keep 20,000 products by key, delete the old ones, and search the cheap ones"""
    count = 20_000
    choices = [rng.integers(len(words), size=count) for words in PRODUCT_WORDS]
    words = [np.array(own)[chosen] for own, chosen in zip(PRODUCT_WORDS, choices, strict=True)]
    names = list(map(" ".join, zip(*words, strict=True)))
    # A product's vector is the sum of its words', so the nearest share the most words.
    parts = (rng.integers(-20, 20, (chosen.max() + 1, 32))[chosen] for chosen in choices)
    vectors = sum(parts, rng.integers(-4, 5, (count, 32))).astype(np.float32)
    years, prices = rng.integers(2000, 2027, count), rng.integers(5, 200, count) - 0.25
    tags = [[tag for tag in ("new", "sale", "recycled") if rng.random() < 0.3] for _ in range(count)]
    keys = np.char.add("sku-", np.arange(count).astype(str))
    rows = {"id": keys, "name": names, "price": prices, "year": years, "tags": tags, "vec": vectors}
    table = c.create_table(TABLE, rows, key="id")
    deleted = table.delete(where="year < 2010")
    hits = table.search(vectors[7], 3, metric="l2", where="price < most", params={"most": 50})
    distances = np.where((years >= 2010) & (prices < 50), ((vectors - vectors[7]) ** 2).sum(1), np.inf)
    expected = (years < 2010).sum(), keys[np.argsort(distances)[:3]]
    summary = f"{deleted:,} went; the nearest to a {names[7]} is a {hits['name'][0]}"
    return Outcome((deleted, hits["id"]), expected, summary)


TASKS: list[Callable[[ts.Client, np.random.Generator], Outcome]] = [
    *(next_tokens, hot_sensors, graph_edges, causal_mask, embeddings),
    *(keypoints, label_losses, page_views, order_totals, similar_products, catalogue),
]
