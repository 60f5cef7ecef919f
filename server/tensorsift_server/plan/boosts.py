"""Finds the steps that scale and bias a search's scores, which its scan then applies."""

from collections.abc import Callable, Mapping, Set

from tensorsift_server.ir.types import Type, max_bytes
from tensorsift_server.ir.values import Boost
from tensorsift_server.plan.steps import Step


def boosted_chain(
    producers: Mapping[int | None, Step],
    slot: int | None,
    is_source: Callable[[Step], bool],
    boosts: Set[Boost],
) -> list[Step]:
    """A source step, and then any that make `slot` from its result by these boosts. Or no steps.

    It sets their `boost`. `producers` has the steps whose results have one reader. A scan scales before it
    adds, and does each once.
    """
    if not (step := producers.get(slot)):
        return []
    if is_source(step):
        return [step]
    for at, operand in enumerate(step.operands):
        boost = step.node.op.as_boost(step.node.message, at, *step.given)
        if boost not in boosts or step.given[at].shape != step.types[0].shape:
            continue
        if chain := boosted_chain(producers, operand, is_source, {Boost.SCALE} - {boost}):
            step.boost = at, boost
            return [*chain, step]
    return []


def broadcasts_scores(step: Step) -> bool:
    """Whether new extents have made a bias longer than the scores, as of a table that is down to one row."""
    return step.boost is not None and step.given[step.boost[0]].shape != step.types[0].shape


def bias_bytes(step: Step) -> int:
    """The size of a dense bias for each row of a boost's scores."""
    return max_bytes(Type(step.types[0].dtype, step.types[0].shape[-1:]))
