"""A model of a table as a dict, random requests against both, and sample rows."""

import datetime
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from click.testing import CliRunner

import tensorsift as ts
from tensorsift_server.cli.main import cli

WIDTH = 4
WORDS = ["", "red", "blue", "grün", "a b", "'", "日本", "\0", "x" * 70]
EPOCH = datetime.datetime(2020, 1, 1)
FILTERS = {
    "year >= 2020": lambda row: row["year"] is not None and row["year"] >= 2020,
    "not year >= 2020": lambda row: row["year"] is not None and row["year"] < 2020,
    "year is None or 'red' in tags": lambda row: row["year"] is None or "red" in (row["tags"] or []),
    "title in words and 3 not in refs": lambda row: row["title"] in WORDS[1:5] and 3 not in row["refs"],
    "title != 'red' and len(refs) > 1": lambda row: (
        row["title"] not in ("red", None) and len(row["refs"]) > 1
    ),
    "seen < '2020-01-20' and author != 2": lambda row: row["seen"].day < 20 and row["author"] != 2,
    "False": lambda row: False,
}
PARAMS = {"words": WORDS[1:5]}


def plain(rows):
    """A result with lists in place of arrays, and None in place of what is masked."""
    return {name: values if isinstance(values, list) else values.tolist() for name, values in rows.items()}


def records(rows):
    rows = plain(rows)
    return [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]


def contents(table):
    """Every row of a table, by key, from one snapshot."""
    return {row[table.key]: row for row in records(table.rows(columns=table.columns, limit=1 << 40))}


class Model:
    """Makes each request of a table and of a dict, and compares the replies.

    It uses only keys of its own, so several can share a table. Vectors are small integers, so that scores are
    exact on every device.
    """

    def __init__(self, table, rng, owner=0, string_keys=False, keys=60):
        self.table, self.rng, self.owner, self.rows = table, rng, owner, {}
        numbers = range(owner * keys, (owner + 1) * keys)
        self.keys = [f"key {number}" if string_keys else number * 7 - 100 for number in numbers]

    @staticmethod
    def create(client, name, string_keys=False, **options):
        """Some of its columns learn their types from their first values."""
        columns = dict.fromkeys(["title", "tags", "refs", "year", "seen", "author", "owner"], ())
        columns |= {
            "id": np.empty(0, str if string_keys else np.int64),
            "vec": np.empty((0, WIDTH), np.float32),
        }
        return client.create_table(name, columns, key="id", **options)

    def step(self):
        requests = [self.upsert] * 3 + [
            self.update,
            self.delete_keys,
            self.delete_where,
            self.get,
            self.count,
        ]
        self._pick([*requests, self.search, self.search])()

    def check(self):
        assert {
            key: row for key, row in contents(self.table).items() if row["owner"] == self.owner
        } == self.rows

    def upsert(self):
        rows = [self._row(self._pick(self.keys)) for _ in range(self.rng.integers(1, 25))]
        distinct = {row["id"] for row in rows}
        assert self.table.upsert(rows) == (len(distinct - set(self.rows)), len(distinct & set(self.rows)))
        self.rows |= {row["id"]: row for row in rows}

    def update(self):
        if self.rows:
            names = ["id", *self._some(["title", "tags", "refs", "year", "vec"], 3)]
            rows = [
                {name: self._row(key)[name] for name in names} for key in self._some(list(self.rows), 9, 1)
            ]
            self.table.upsert(rows)
            for row in rows:
                self.rows[row["id"]] = self.rows[row["id"]] | row

    def delete_keys(self):
        keys = self._some(self.keys, 12)
        assert self.table.delete(keys) == sum(self.rows.pop(key, None) is not None for key in keys)

    def delete_where(self):
        options, passing = self._filter()
        assert self.table.delete(**options) == len(passing)
        for row in passing:
            del self.rows[row["id"]]

    def get(self):
        keys = self._some(list(self.rows), 8) + self._some(self.keys, 1)
        try:
            found = records(self.table.get(keys, self.table.columns))
        except ts.NotFound:
            found = None
        assert found == ([self.rows[key] for key in keys] if set(keys) <= set(self.rows) else None)

    def count(self):
        options, passing = self._filter()
        assert self.table.count(**options) == len(passing)

    def search(self):
        options, passing = self._filter()
        metric, group = self._pick(["dot", "l2"]), self._pick([None, None, "author", "title", "year"])
        k, offset = int(self.rng.integers(8)), self._pick([0, 0, 2])
        excluded, boost = self._some(self.keys, 10), self._pick([None, "(year - 2020) / 2"])
        queries = self.rng.integers(-9, 10, (self._pick([1, 1, 3]), WIDTH))
        options |= {
            "metric": metric,
            "group_by": group,
            "offset": offset,
            "exclude": excluded,
            "boost": boost,
        }
        results = self.table.search(
            queries[0] if len(queries) == 1 else queries, k, columns=self.table.columns, **options
        )
        sign = -1 if metric == "l2" else 1

        def score(row, query):
            vector, bonus = np.array(row["vec"]), (row["year"] - 2020) / 2 if boost and row["year"] else 0
            return (((vector - query) ** 2).sum() if metric == "l2" else vector @ query) + sign * bonus

        for query, hits in zip(queries, [results] if len(queries) == 1 else results, strict=True):
            best = {}
            for row in passing:
                if row["id"] not in excluded:
                    own = row[group or "id"]
                    best[own] = max(best.get(own, -math.inf), sign * score(row, query))
            hits = records(hits)
            assert [sign * hit["score"] for hit in hits] == sorted(best.values(), reverse=True)[offset:][:k]
            assert len({hit[group or "id"] for hit in hits}) == len(hits)
            for hit in hits:  # Ties leave a choice of rows, so each is checked by itself.
                assert hit.pop("score") == score(hit, query) == sign * best[hit[group or "id"]]
                assert hit in passing
                assert hit["id"] not in excluded

    def _filter(self):
        text = self._pick([*FILTERS, "True", "True", "True"])
        passing = [row for row in self.rows.values() if FILTERS.get(text, bool)(row)]
        return {"where": f"owner == me and ({text})", "params": PARAMS | {"me": self.owner}}, passing

    def _row(self, key):
        rng = self.rng
        return {
            "id": key,
            "title": self._pick([*WORDS, None]),
            "tags": None if rng.random() < 0.05 else self._some(WORDS, 3),
            "refs": rng.integers(6, size=rng.integers(4)).tolist(),
            "year": None if rng.random() < 0.05 else int(rng.integers(2015, 2025)),
            "seen": EPOCH + datetime.timedelta(hours=int(rng.integers(700))),
            "author": int(rng.integers(5)),
            "owner": self.owner,
            "vec": rng.integers(-9, 10, WIDTH).astype(float).tolist(),
        }

    def _pick(self, items):
        return items[self.rng.integers(len(items))]

    def _some(self, items, most, least=0):
        return [self._pick(items) for _ in range(self.rng.integers(least, most + 1) if items else 0)]


def run_models(client, seed, steps, writers=1, between=None, **options):
    """Run a model for each writer, on one new table. `between` is called while they run, until they end."""
    table = Model.create(client, f"model {seed}", string_keys=seed % 2, **options)
    models = [Model(table, np.random.default_rng([seed, owner]), owner, seed % 2) for owner in range(writers)]

    def run(model):
        for _ in range(steps):
            model.step()

    with ThreadPoolExecutor(writers) as threads:
        running = [threads.submit(run, model) for model in models]
        while between and not all(future.done() for future in running):
            between()
        for future in running:
            future.result()
    for model in models:
        model.check()
    assert table.count() == sum(len(model.rows) for model in models)
    return table


#: A column of each type, as `plain` gives it.
EVERY_TYPE = {
    "id": ["a", "", "日本"],
    "count": [1, None, -(2**63)],
    "flag": [True, False, None],
    "price": [0.5, math.inf, None],
    "vec": [[1.0, 0.0], [0.0, 1.0], [3.0, 4.0]],
    "grid": [[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[0, 0], [0, 9]]],
    "doc title": ["=1+1", None, 'line\nbreak, "quoted"\x1b[31m'],
    "tags": [["x", ""], [], None],
    "refs": [None, [2**64 - 1, 0], []],
    "seen": [datetime.datetime(2024, 3, 31, 9, 30, 0, 5), None, datetime.datetime(1, 1, 1)],
    "day": [datetime.date(1969, 12, 31), datetime.date(2024, 2, 29), None],
    "nothing": [None, None, None],
    "empty": [[], None, []],
}


def every_row(table):
    return plain(table.rows(columns=table.columns, limit=1 << 40))


def rewrite_text(client, rounds, **options):
    """Rewrite 30 KB of text and lists this often, and return the most that the table ever stored."""
    keys, most = np.arange(20), 0
    table = client.create_table("rewritten", {"id": [], "text": [], "tags": []}, key="id", **options)
    for number in range(rounds):
        rows = {"id": keys, "text": [f"{number} {key} " + "x" * 1000 for key in keys]}
        table.upsert(rows | {"tags": [[f"tag {number}"] * (10 + key) for key in keys]})
        if number % 7 == 0:
            most = max(most, client.table("rewritten")._info.stored_bytes)
    assert table.get(keys)["text"] == rows["text"]
    assert table.count("tag in tags and len(tags) >= 20", params={"tag": f"tag {rounds - 1}"}) == 10
    return most


def command(server, *arguments, status=0):
    """Run `tensorsift` in this process, and return its output, or if it must fail, its message."""
    result = CliRunner().invoke(cli, [*map(str, arguments), "--server", server.address])
    if not isinstance(result.exception, ts.Error | SystemExit | None):
        raise result.exception
    assert result.exit_code == status, (result.output, result.exception)
    return f"{result.output}{result.exception}" if status else result.stdout


def table_command(server):
    return functools.partial(command, server, "table")
