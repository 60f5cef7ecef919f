"""Type annotations for kernels, and their translation to Numba signatures."""

import itertools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from numba import types

from tensorsift_kernels.compiler.specialisation import Specialisation

T = TypeVar("T")
U = TypeVar("U")
_Item = TypeVar("_Item", covariant=True)

#: Kernels that only move elements see them as integers of the same size.
WORDS = ("int32", "int64", "int16", "int8")
WORD_OF_SIZE = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}


class Ptr(Protocol, Generic[_Item]):
    """A C pointer to a NumPy scalar type or a type variable. Indices are not checked, and do not wrap."""

    def __getitem__(self, index: int, /) -> Any: ...
    def __setitem__(self, index: int, value: Any, /) -> None: ...
    def __add__(self, items: int, /) -> Self: ...
    def __sub__(self, items: int, /) -> Self: ...


class Template:
    """A generic kernel: a module-level function, and the Numba types of each of its type variables.

    Parameters are annotated `Ptr[...]`, `int` (int64), `float` (float64) or `bool`.
    """

    def __init__(self, function: Callable[..., Any], choices: Mapping[str, Sequence[str]]) -> None:
        self.function = function
        self.choices = choices
        self.__doc__ = function.__doc__

    def specialisation(self, variant: tuple[str, ...], target: str) -> Specialisation:
        return Specialisation(self.function.__module__, self.function.__name__, variant, target)

    def specialisations(self, target: str) -> list[Specialisation]:
        return [self.specialisation(variant, target) for variant in itertools.product(*self.choices.values())]

    def signature(self, variant: tuple[str, ...]) -> Any:
        bound = dict(zip(self.choices, variant, strict=True))
        if any(chosen not in self.choices[name] for name, chosen in bound.items()):
            raise KeyError(f"{self.function.__name__} is not declared for {variant}")
        hints = typing.get_type_hints(self.function).values()
        *parameters, result = (self.numba_type(hint, bound) for hint in hints)
        return result(*parameters)

    def numba_type(self, hint: Any, bound: Mapping[str, str]) -> Any:
        """Translate one annotation. `bound` has the chosen type of each type variable."""
        if typing.get_origin(hint) is Ptr:
            name = typing.get_args(hint)[0].__name__
            return types.CPointer(getattr(types, bound.get(name, name)))
        return _SCALARS[hint]


def commonest_first(kernels: Iterable[Template], target: str) -> list[Specialisation]:
    """Every kernel's first variant, then every second one: kernels list their commonest types first."""
    ranked = sorted(pair for kernel in kernels for pair in enumerate(kernel.specialisations(target)))
    return [specialisation for _, specialisation in ranked]
