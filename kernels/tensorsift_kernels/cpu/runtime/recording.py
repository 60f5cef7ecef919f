"""Records the kernels that some ops call, so that they can be called again with none of the ops' Python.

A replay is right only if that Python's choices depend on nothing but its operands' types and addresses, and
its kernels' results. The results are checked, and the rest is for the caller to know.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorsift_kernels.launch import Launch
from tensorsift_kernels.view import View


class _Call(NamedTuple):
    function: Any
    #: As ctypes values. A view has become its address, so that a recording keeps no buffer.
    args: list[Any]
    #: The state of its parallel loop, if it has one.
    work: Any
    result: Any


class Recording:
    """Kernel calls on one thread. Their launch must outlive it."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        #: False once a call has shared its loop with a thread, or has written to its caller's table.
        self.is_repeatable = True

    @contextlib.contextmanager
    def of(self, launch: Launch) -> Iterator[None]:
        """Record the kernels that are loaded for `launch` during the block."""
        launch.wrap_kernel = lambda function: _Recorder(self, function)
        try:
            yield
        finally:
            launch.wrap_kernel = None

    def replay(self) -> bool:
        """Make the calls again. Stops, and returns False, at one whose result is not as recorded."""
        for function, args, work, result in self.calls:
            if work:
                work[0] = 0
            if function(*args) != result:
                return False
        return True


class _Recorder:
    """Stands for a loaded kernel, also as the argument of another."""

    def __init__(self, recording: Recording, function: Callable[..., Any]) -> None:
        self._recording, self._as_parameter_ = recording, function

    def __call__(self, *args: Any) -> Any:
        function: Any = self._as_parameter_
        recording, work = self._recording, None
        tables = [(arg, bytes(arg)) for arg in args if isinstance(arg, ctypes.Array)]
        result = function(*args)
        for table, before in tables:
            if bytes(table) != before:
                is_new = table is args[0] and not any(call.work is table for call in recording.calls)
                recording.is_repeatable &= is_new and before == bytes(8) + bytes(table)[8:]
                work = table
        recording.calls.append(_Call(function, list(map(_converted, function.argtypes, args)), work, result))
        return result


def _converted(kind: Any, arg: Any) -> Any:
    if isinstance(arg, View):
        return kind(arg.address)
    if isinstance(arg, _Recorder):
        return arg._as_parameter_
    return kind(arg) if isinstance(arg, int | float) else arg
