"""Collects the gradients of every use of a table in one backward pass, so that they make one step."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

_NUMBERS = 1 << 60
#: Takes a pass's distinct ids, and the sum of each one's gradients.
Step: TypeAlias = Callable[[torch.Tensor, torch.Tensor], None]


@dataclasses.dataclass
class _Use:
    """The graph owns it, so a pass that fails leaves nothing behind."""

    number: int
    ids: torch.Tensor
    step: Step
    gradient: torch.Tensor = dataclasses.field(default_factory=torch.Tensor)


class Gradients:
    """Each use depends on one leaf, whose sparse gradient lists the uses that a pass has reached.

    Autograd sums that gradient before it calls the leaf's hook, which so runs once, after the last use.
    """

    def __init__(self) -> None:
        self._leaf = torch.zeros(()).expand(_NUMBERS).requires_grad_()
        self._uses: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._leaf.register_hook(functools.partial(_step, self._uses))
        self._leaf.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, ()

    def track(self, ids: torch.Tensor, rows: torch.Tensor, step: Step) -> torch.Tensor:
        use = _Use(next(self._numbers), ids, step)
        self._uses[use.number] = use
        tracked: torch.Tensor = _Track.apply(self._leaf, rows, use)
        return tracked


def _step(uses: Mapping[int, _Use], reached: torch.Tensor) -> None:
    own = [uses[number] for number in reached.coalesce().indices()[0].tolist()]
    ids, inverse = torch.cat([use.ids for use in own]).unique(return_inverse=True)
    parts = torch.cat([use.gradient for use in own])
    own[-1].step(ids, parts.new_zeros(len(ids), parts.shape[1]).index_add_(0, inverse, parts))


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, rows: torch.Tensor, use: _Use) -> torch.Tensor:
        ctx.use = use
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.use.gradient = gradient.detach().cpu()
        return (
            torch.sparse_coo_tensor([[ctx.use.number]], [1.0], (_NUMBERS,), check_invariants=False),
            None,
            None,
        )
