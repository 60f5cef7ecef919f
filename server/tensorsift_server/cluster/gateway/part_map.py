"""The gateway's record of which parts the shards should hold."""

import collections
from collections.abc import Iterable

from tensorsift_server.cluster.gateway.manifest import ETAG_PREFIX, Manifest, ShardedEntry
from tensorsift_server.store.catalogue import Catalogue


class PartMap:
    """The etags of every sharded tensor's parts. Change it only under the latches of their names.

    The map follows the catalogue, except that an expired tensor stays until the shards are told to delete it.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        #: The parts' etags by name, or None for a damaged entry, whose parts are kept in case it is repaired.
        self._parts: dict[str, tuple[str, ...] | None] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def restore(self) -> None:
        """Recognise the manifests among the entries that the journal has loaded."""
        for entry in list(self._catalogue.listed()):
            if entry.damage:
                self._parts[entry.name] = None
            elif entry.etag.startswith(ETAG_PREFIX):
                self._catalogue.publish(table := ShardedEntry.of(entry, Manifest.read(entry)))
                self._parts[entry.name] = table.manifest.parts

    def expected_parts(self, shard: int) -> dict[str, str | None]:
        """The etag of each part that the shard should hold, by name. None means whichever version it has."""
        return {
            name: (parts and parts[shard]) or None
            for name, parts in self._parts.items()
            if not parts or parts[shard]
        }

    def expired(self) -> list[str]:
        """The names that are still in the map, but no longer in the catalogue."""
        return [name for name in self._parts if not self._catalogue.find(name)]

    def update(self, names: Iterable[str], tables: Iterable[ShardedEntry]) -> dict[int, dict[str, str]]:
        """Record a commit that wrote or deleted `names`, of which `tables` are now sharded.

        Returns the obsolete parts, as etags by shard and name: those that no new part has replaced and that
        no tensor needs.
        """
        old_parts = {name: self._parts.pop(name, None) for name in names}
        self._parts.update({table.name: table.manifest.parts for table in tables})
        obsolete: dict[int, dict[str, str]] = collections.defaultdict(dict)
        for name, parts in old_parts.items():
            new_parts = self._parts.get(name)
            for shard, etag in enumerate(parts or ()):
                if etag and not (new_parts and new_parts[shard]):
                    obsolete[shard][name] = etag
        return obsolete
