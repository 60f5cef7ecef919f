"""The optimisers, as programs. Each has the settings, defaults and arithmetic of PyTorch's sparse one."""

import abc
import dataclasses
import math
from typing import ClassVar, TypeAlias

import tensorsift as ts
from tensorsift._arguments import bad_argument
from tensorsift._shared.dtypes import Array

#: By name: an optimiser's state for the rows of a step.
Moments: TypeAlias = dict[str, ts.Value]


@dataclasses.dataclass
class Optimizer(abc.ABC):
    """A setting may be changed between steps, as a schedule does with `lr`."""

    #: The tensors of state that have a row for each of the table's. With any, it counts its steps too.
    moments: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, setting in dataclasses.asdict(self).items():
            if name == "betas":
                if len(setting) != 2 or not all(0 <= beta < 1 for beta in setting):
                    raise bad_argument(name, setting, "two numbers in [0, 1)")
            elif not 0 <= setting < math.inf:
                raise bad_argument(name, setting, "a finite number that is not negative")

    @abc.abstractmethod
    def step(self, gradient: Array, old: Moments, count: ts.Value) -> tuple[ts.Value | Array, Moments]:
        """What to subtract from the rows, and their new moments. `count` is a float64, and 1 at first."""


@dataclasses.dataclass
class SGD(Optimizer):
    """As `torch.optim.SGD`, without momentum."""

    lr: float = 1e-3

    def step(self, gradient: Array, old: Moments, count: ts.Value) -> tuple[Array, Moments]:
        return gradient * float(self.lr), {}


@dataclasses.dataclass
class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    lr: float = 1e-2
    _: dataclasses.KW_ONLY
    lr_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10

    moments = ("sum",)

    def step(self, gradient: Array, old: Moments, count: ts.Value) -> tuple[ts.Value, Moments]:
        rate = ts.cast(self.lr / (1 + (count - 1) * self.lr_decay), gradient.dtype)
        squares = old["sum"] + gradient * gradient
        scale = ts.sqrt(squares + self.initial_accumulator_value) + self.eps
        return rate * (gradient / scale), {"sum": squares}


@dataclasses.dataclass
class Adam(Optimizer):
    """As `torch.optim.SparseAdam`: only the rows of a step have their moments updated."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    moments = ("exp_avg", "exp_avg_sq")

    def step(self, gradient: Array, old: Moments, count: ts.Value) -> tuple[ts.Value, Moments]:
        mean, square = (
            old[name] + (sample - old[name]) * (1 - beta)
            for name, sample, beta in zip(
                self.moments, (gradient, gradient * gradient), self.betas, strict=True
            )
        )
        first, second = (1 - ts.exp(count * ts.log(float(beta))) for beta in self.betas)
        rate = ts.cast(self.lr * ts.sqrt(second) / first, gradient.dtype)
        return mean / (ts.sqrt(square) + self.eps) * rate, {"exp_avg": mean, "exp_avg_sq": square}


def state_name(table: str, kind: type[Optimizer], part: str) -> str:
    return f"{table}/{kind.__name__.lower()}/{part}"


def all_state_names(table: str) -> list[str]:
    return [state_name(table, kind, part) for kind in (Adagrad, Adam) for part in (*kind.moments, "step")]
