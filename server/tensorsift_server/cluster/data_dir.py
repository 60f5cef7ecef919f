"""A cluster's data folder. docs/cluster.md specifies the format, which every later release must open.

The gateway has an ordinary data folder, with one more inside it for each shard. A note in each names its
owner, so that none is ever opened as part of another cluster, or by a single server.
"""

import json
import secrets
from pathlib import Path
from typing import Any

from tensorsift import FailedPrecondition
from tensorsift_server.cluster.protocol import ShardSettings
from tensorsift_server.store.disk.data_dir import make_folder
from tensorsift_server.store.journal import Commit, Journal
from tensorsift_server.store.store import Store

#: The version of the cluster's format on disk, which covers the notes, the manifests and `Partitioning`.
FORMAT = 1
NOTE = "cluster"


def make_shard_folder(path: Path, number: int) -> Path:
    """Create shard `number`'s folder inside the gateway's, if it is missing, and return its path."""
    folder = path.absolute() / "shards" / str(number)
    make_folder(folder.parent)
    make_folder(folder)
    return folder


def check_not_cluster(journal: Journal, path: Path) -> None:
    """Refuse to serve a cluster's folder without its shards."""
    if note := _read_note(journal):
        advice = (
            "start the gateway on the folder around it"
            if "shard" in note
            else f"add --ray ADDRESS --shards {note['shards']}"
        )
        raise FailedPrecondition("WRONG_SHARD_COUNT", f"{path} belongs to a cluster; {advice}")


def check_gateway(journal: Journal, path: Path, shards: int) -> None:
    """Refuse a shard's folder, one written with another shard count, or one that has only its shards."""
    note = _read_note(journal)
    if not note and any(path.glob("shards/*/*")):
        raise FailedPrecondition(
            "BAD_FOLDER",
            f"{path} has shards, but not the gateway's catalogue of them; restore the whole folder",
        )
    if note and "shard" in note:
        check_not_cluster(journal, path)
    if note and note["shards"] != shards:
        raise FailedPrecondition(
            "WRONG_SHARD_COUNT",
            f"{path} was written with --shards {note['shards']}, and cannot be read with {shards}; "
            "to change the count, copy the tensors to a gateway with a new folder",
        )


async def mark_gateway(store: Store, shards: int) -> str:
    """Record the shard count and a new cluster id on the first start. Return the cluster id."""
    note = _read_note(store.journal)
    if not note:
        await _write_note(store, note := {"format": FORMAT, "id": secrets.token_hex(12), "shards": shards})
    return str(note["id"])


def require_folder(path: Path) -> Path:
    """Return `path`, a shard's folder, which the gateway has created and this node must be able to see.

    A shard that created the folder itself would keep its rows where no other node can read them.
    """
    if not path.is_dir():
        raise FailedPrecondition(
            "BAD_FOLDER", f"its node has no folder {path}; mount --data-dir at the same path on every node"
        )
    return path


def check_shard(journal: Journal, settings: ShardSettings) -> None:
    """Refuse a folder whose note names another shard or cluster."""
    if (note := _read_note(journal)) and note != _shard_note(settings):
        raise FailedPrecondition("BAD_FOLDER", f"{settings.folder} belongs to another shard or cluster")


async def mark_shard(store: Store, settings: ShardSettings) -> None:
    """Record the shard's number and cluster id on its first start."""
    if not _read_note(store.journal):
        await _write_note(store, _shard_note(settings))


def _shard_note(settings: ShardSettings) -> dict[str, Any]:
    return {"format": FORMAT, "id": settings.cluster, "shard": settings.number}


def _read_note(journal: Journal) -> dict[str, Any]:
    """The folder's cluster note, or an empty dict. A note of a newer format is refused."""
    note: dict[str, Any] = json.loads(journal.notes.get(NOTE, b"{}"))
    if note and note["format"] > FORMAT:
        raise FailedPrecondition(
            "NEWER_FORMAT",
            f"the data folder has cluster format {note['format']}, and this release reads up to {FORMAT}; "
            "upgrade tensorsift",
        )
    return note


async def _write_note(store: Store, note: dict[str, Any]) -> None:
    await store.commit(Commit([], {}, [], None, {NOTE: json.dumps(note).encode()}))
