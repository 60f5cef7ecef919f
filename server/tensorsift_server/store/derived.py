"""The protocol for derived structures: indexes and caches that are computed from a stored tensor.

A structure belongs to one version of the tensor, and only makes calls faster. It is never written to disk,
and the store may drop it at any time, so no result may depend on it.
"""

from collections.abc import Iterable
from typing import Protocol

from tensorsift_kernels.view import View
from tensorsift_server.device.allocator import Lease
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.patch import Patch


class DerivedStructure(Protocol):
    """Data that a reader finds in `Entry.derived`, once `Store.attach_derived` has put it there.

    Commits change it in place, so use it only under the lock of the snapshot that has its entry. Dropping it
    only removes the entry's reference: its memory is freed when the last reader lets go of it too.
    """

    @property
    def kind(self) -> str:
        """Its key in `Entry.derived`. An entry has at most one structure of each kind."""

    @property
    def leases(self) -> Iterable[Lease]:
        """All of its memory, leased from the allocator of the tensor's device so the budget counts it."""

    def update(self, cx: Context, view: View, patch: Patch) -> bool:
        """Catch up with a committed patch. If this returns False or raises, the structure is dropped.

        `view` is the new version, and already holds the patch; the rows that were overwritten may be gone.
        The shape may have changed too. It is called once for each patch, in order, as a job of the tensor's
        device and while no reader is running. Readers and the commit wait for it, so return False rather
        than wait for a compile or do work out of proportion to the patch.
        """
