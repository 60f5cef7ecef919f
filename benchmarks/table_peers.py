"""LanceDB and PostgreSQL with pgvector, each holding the benchmark's table and searching it exactly."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import psycopg
import pyarrow as pa
from lancedb.index import Bitmap, BTree, LabelList
from pgvector.psycopg import register_vector

from tensorsift._shared.dtypes import Array
from tests.support.servers import wait_until

POSTGRES_BIN = Path(os.environ.get("POSTGRES_BIN", "build/postgres/bin")).absolute()
#: It keeps the table in memory, scans on every core, and syncs each commit, as it does by default.
SETTINGS = {
    "shared_buffers": "3GB",
    "work_mem": "256MB",
    "maintenance_work_mem": "512MB",
    "max_wal_size": "8GB",
    "max_parallel_workers_per_gather": os.cpu_count(),
    "jit": "off",
    "listen_addresses": "127.0.0.1",
}
COLUMNS = {"id": "int8", "vec": "vector", "title": "text", "tenant": "text", "year": "int2", "tags": "text[]"}
Rows = dict[str, Any]
#: Takes a query, k and a filter, and returns the ids, titles and distances.
Searcher = Callable[[Array, int, str], tuple[Any, Any, Any]]


class Lance:
    """LanceDB, in this process."""

    def __init__(self, folder: Path, rows: Rows) -> None:
        self._table = lancedb.connect(folder).create_table("docs", _arrow(rows))
        self._table.create_index("id", config=BTree())
        self._indexed = lancedb.connect(folder).create_table("indexed", _arrow(rows))
        for column, config in ("tenant", Bitmap()), ("year", Bitmap()), ("tags", LabelList()):
            self._indexed.create_index(column, config=config)

    def upserters(self) -> dict[str, Callable[[Rows], object]]:
        merge = self._table.merge_insert
        return {
            "LanceDB": lambda rows: (
                merge("id").when_matched_update_all().when_not_matched_insert_all().execute(_arrow(rows))
            )
        }

    def count(self) -> int:
        return self._table.count_rows()

    def titles(self, ids: Array) -> list[str]:
        found = self._table.search().where(f"id IN {tuple(ids.tolist())}").select(["id", "title"]).to_arrow()
        return found["title"].to_pylist()

    def searchers(self) -> dict[str, Searcher]:
        def searcher(table: Any) -> Searcher:
            def search(query: Array, k: int, where: str) -> tuple[Any, Any, Any]:
                builder = table.search(query).distance_type("cosine").select(["id", "title", "_distance"])
                hits = builder.where(where, prefilter=True).limit(k).to_arrow()
                return hits["id"].to_numpy(), hits["title"].to_pylist(), hits["_distance"].to_numpy()

            return search

        return {"LanceDB": searcher(self._table), "LanceDB with scalar indexes": searcher(self._indexed)}


def _arrow(rows: Rows) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(rows["vec"].reshape(-1), rows["vec"].shape[1])
    return pa.table(rows | {"vec": vectors})


class Postgres:
    """A connection to a server of its own."""

    def __init__(self, connection: psycopg.Connection, rows: Rows) -> None:
        self._connection, self._execute = connection, connection.execute
        self._execute("CREATE EXTENSION vector")
        register_vector(connection)
        types = COLUMNS | {"vec": f"vector({rows['vec'].shape[1]}) STORAGE PLAIN"}
        self._execute(f"CREATE TABLE docs ({', '.join(f'{name} {own}' for name, own in types.items())})")
        with connection.cursor().copy("COPY docs FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(list(COLUMNS.values()))
            for row in _tuples(rows):
                copy.write_row(row)
        self._execute("ALTER TABLE docs ADD PRIMARY KEY (id)")
        self._execute("VACUUM ANALYZE docs")
        self._execute("CHECKPOINT")

    def upserters(self) -> dict[str, Callable[[Rows], object]]:
        conflict = (
            f"ON CONFLICT (id) DO UPDATE SET {', '.join(f'{n} = excluded.{n}' for n in list(COLUMNS)[1:])}"
        )

        def by_values(rows: Rows) -> None:
            values = ", ".join([f"({', '.join(['%b'] * len(COLUMNS))})"] * len(rows["id"]))
            flat = list(itertools.chain.from_iterable(_tuples(rows)))
            self._execute(f"INSERT INTO docs VALUES {values} {conflict}", flat, prepare=True)

        def by_arrays(rows: Rows) -> None:
            arrays = "unnest(%b::int8[], %b::vector[], %b::text[], %b::text[], %b::int2[], %b::text[])"
            select = f"SELECT a, b, c, d, e, string_to_array(f, ',') FROM {arrays} AS t(a, b, c, d, e, f)"
            columns = _lists(rows | {"tags": list(map(",".join, rows["tags"]))})
            self._execute(f"INSERT INTO docs {select} {conflict}", columns, prepare=True)

        return {"pgvector, by VALUES": by_values, "pgvector, by unnest": by_arrays}

    def count(self) -> int:
        return self._execute("SELECT count(*) FROM docs").fetchone()[0]

    def titles(self, ids: Array) -> list[str]:
        rows = self._execute(
            "SELECT id, title FROM docs WHERE id = ANY(%b::int8[])", [ids.tolist()], prepare=True
        )
        return [title for _, title in rows.fetchall()]

    @contextlib.contextmanager
    def searchers(self) -> Iterator[dict[str, Searcher]]:
        """The indexes of the filters' columns exist only meanwhile, since they would slow its upserts."""
        self._execute("CREATE INDEX by_tenant ON docs (tenant, year)")
        self._execute("CREATE INDEX by_tag ON docs USING gin (tags)")
        self._execute("VACUUM ANALYZE docs")

        def searcher(uses_indexes: bool) -> Searcher:
            def search(query: Array, k: int, where: str) -> tuple[Any, Any, Any]:
                self._execute(
                    f"SET enable_bitmapscan = {uses_indexes}; SET enable_indexscan = {uses_indexes}"
                )
                text = f"SELECT id, title, vec <=> %b AS d FROM docs WHERE {where} ORDER BY d LIMIT {k}"
                return tuple(zip(*self._execute(text, [query], prepare=False).fetchall(), strict=True))

            return search

        yield {"pgvector": searcher(False), "pgvector with scalar indexes": searcher(True)}
        self._execute("DROP INDEX by_tenant, by_tag; RESET ALL; CHECKPOINT")


def _lists(rows: Rows) -> list[list[Any]]:
    columns = (rows[name] for name in COLUMNS)
    return [own.tolist() if isinstance(own, np.ndarray) and own.ndim == 1 else list(own) for own in columns]


def _tuples(rows: Rows) -> Iterator[tuple[Any, ...]]:
    return zip(*_lists(rows), strict=True)


@contextlib.contextmanager
def postgres(rows: Rows) -> Iterator[Postgres]:
    """A new server, on loopback. It is reached on its Unix socket, as tensorsift is."""
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(
            [POSTGRES_BIN / "initdb", "-D", "data", "-U", "bench", "-E", "UTF8", "--auth-host=reject"],
            check=True,
            **quietly,
        )
        flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
        with subprocess.Popen(
            [POSTGRES_BIN / "postgres", "-D", "data", "-k", folder, "-p", str(port), *flags], **quietly
        ) as process:
            try:
                ready = [POSTGRES_BIN / "pg_isready", "-q", "-h", folder, "-p", str(port), "-U", "bench"]
                wait_until(lambda: not subprocess.run(ready).returncode)
                with psycopg.connect(
                    host=folder, port=port, user="bench", dbname="postgres", autocommit=True
                ) as connection:
                    yield Postgres(connection, rows)
            finally:
                process.terminate()
