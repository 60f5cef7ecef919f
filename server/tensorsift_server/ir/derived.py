"""Derived structures: indexes and caches that are computed from a stored tensor.

A structure follows one name through its commits, and only makes calls faster. It is never written to disk,
and it may be evicted at any time, so no result may depend on it.
"""

import abc
from typing import Protocol

from tensorsift_kernels.backend import Backend
from tensorsift_kernels.launch import Allocator
from tensorsift_kernels.view import Shape, View
from tensorsift_server.ir.context import Context
from tensorsift_server.ir.patch import Patch


class DerivedAllocator(Allocator, Protocol):
    """The allocator of the context in which a structure is made."""

    def lengthened(self, view: View, shape: Shape) -> View | None:
        """A longer view of the memory, which may move. None if that would take a copy or an eviction."""


class DerivedStructure(abc.ABC):
    """Data that a call finds in `Entry.derived`, and only while that entry is the current version.

    It is attached empty, and built a step at a time. Commits come between the steps, and change it in place.
    So use it only under the lock or the running reader of a snapshot. Unless its kind says otherwise, that
    snapshot's entry must still have it.
    """

    #: Its key in `Entry.derived`. An entry has at most one structure of each kind.
    kind: str

    def __init__(self, cx: Context, view: View) -> None:
        """Allocate it for a tensor of this type, whose elements it must not read."""
        #: None once it is evicted. Any thread may do that, so a user takes its own reference first.
        self.memory: View | None = None
        self.is_built = False
        #: Whether it has failed so many calls that a new one should be built.
        self.is_worn = False

    @staticmethod
    @abc.abstractmethod
    def bytes_for(view: View, backend: Backend) -> int:
        """Its memory for a tensor of this type on that device, or 0 if it would not gain from one."""

    @abc.abstractmethod
    def build(self, cx: Context, view: View, traffic: int) -> bool:
        """Do about this much of what is left to build. If this returns False, the structure is evicted."""

    @abc.abstractmethod
    def update(self, cx: Context, view: View, patch: Patch) -> bool:
        """Catch up with a committed patch. If this returns False or raises, the structure is evicted.

        `view` is the new version, and already holds the patch; the rows that were overwritten may be gone.
        The shape may have changed too. It is called once for each patch, in order, as a job of the tensor's
        device and while no reader is running. Readers and the commit wait for it, so return False rather
        than wait for a compile or do work out of proportion to the patch.
        """

    @property
    def is_ready(self) -> bool:
        return self.is_built and self.memory is not None

    def evict(self) -> None:
        """Free its memory, once any user has finished with it."""
        self.memory = None
