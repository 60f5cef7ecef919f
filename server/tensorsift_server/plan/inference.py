"""Type inference, the planner's first pass: it types every literal and result, and so validates a program."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tensorsift import Error, InvalidArgument
from tensorsift_kernels.view import BOOL, FLOAT64, INT64, DType
from tensorsift_server.ir import checks
from tensorsift_server.ir.literals import default_dtype
from tensorsift_server.ir.op import Role
from tensorsift_server.ir.types import MAX_BYTES, Symbol, Type, check_shape, is_known
from tensorsift_server.plan.program import Node, Program
from tensorsift_server.plan.steps import Conversion, Plan, Source, Step

_DATA = (Role.DATA, Role.COMPARAND)


def infer_types(node: Node, operands: list[Any]) -> tuple[Type, ...]:
    """The types of the node's results, given its operands or their types."""
    found = node.op.infer(node.message, *operands)
    types: tuple[Type, ...] = (found,) if node.op.results == 1 else found
    for result in types:
        check_shape(result)
    return types


def typed_plan(program: Program, sources: Mapping[int, Source]) -> Plan:
    """A plan with a step for every node, and no choices made yet."""
    types = [sources[slot].type if slot in sources else None for slot in range(program.slots)]
    plan = Plan(program, types, set(sources).difference(program.stored.values()), [], [])
    for node in program.nodes:
        try:
            step = _step(plan, node, sources)
        except Error as error:
            raise node.locate(error) from None
        for slot, result in zip(node.outputs, step.types, strict=True):
            types[slot] = result
        plan.steps.append(step)
    return plan


def retyped_step(step: Step, types: Sequence[Type] | Mapping[int, Type]) -> Step:
    """A copy of the step, validated and typed for these types of the plan's slots."""
    given = [
        old if slot is None or at in step.numbers else types[slot]
        for at, (slot, old) in enumerate(zip(step.operands, step.given, strict=True))
    ]
    try:
        results = infer_types(step.node, given)
    except Error as error:
        raise step.node.locate(error) from None
    return dataclasses.replace(step, given=given, types=results, exact=_is_exact(given))


def _is_exact(given: list[Any]) -> bool:
    return all(is_known(operand.shape if isinstance(operand, Type) else [operand]) for operand in given)


def _step(plan: Plan, node: Node, sources: Mapping[int, Source]) -> Step:
    literal = [slot is not None and slot in sources and sources[slot].literal for slot in node.operands]
    operands, numbers = list(node.operands), []
    given: list[Any] = [None if slot is None else plan.types[slot] for slot in operands]
    data = [at for at, role in enumerate(node.roles) if given[at] and role in _DATA]
    data_dtypes = [given[at].dtype for at in data]
    # The dtype that literal data adopts: that of the first data operand which is not a literal.
    partner = next((given[at].dtype for at in data if not literal[at]), None)
    for at, (field, role, slot) in enumerate(zip(node.fields, node.roles, node.operands, strict=True)):
        if slot is None:
            continue
        if role in (Role.COUNT, Role.AXIS):
            given[at] = _const_value(field, role, given[at], sources.get(slot))
            numbers.append(at)
        elif literal[at] and role is Role.COMPARAND and partner and not given[at].shape:
            given[at] = Type(partner, ())
            numbers.append(at)
        elif literal[at]:
            dtype = _literal_dtype(node, at, given[at], partner, data_dtypes)
            if dtype != given[at].dtype:
                given[at], operands[at] = Type(dtype, given[at].shape), len(plan.types)
                is_guess = role in _DATA and not (partner or node.op.literal_dtype(node.message))
                conversion = Conversion(slot, len(plan.types), dtype, node, field, is_guess)
                plan.conversions.append(conversion)
                plan.on_host.add(len(plan.types))
                plan.types.append(given[at])
    return Step(node, operands, given, infer_types(node, given), numbers, _is_exact(given))


def _const_value(field: str, role: Role, given: Type, source: Source | None) -> int | Symbol:
    """A count or an axis: its value, or a symbol for a count that the program computes."""
    checks.require_integer(field, given)
    checks.require_rank(field, given, 0)
    if source is not None and source.const_value is not None:
        return source.const_value
    if role is Role.AXIS:
        raise InvalidArgument("BAD_AXIS", f"{field} is a node's output; use an input or a stored scalar")
    return Symbol(MAX_BYTES)


def _literal_dtype(node: Node, at: int, own: Type, partner: DType | None, data: list[DType]) -> DType:
    role = node.roles[at]
    if role is Role.MASK:
        return BOOL
    if role is Role.INDICES:
        if 0 not in own.shape:
            checks.require_integer(node.fields[at], own)
        # uint64 stays, so that the op can report an index too large for int64 as out of bounds.
        return own.dtype if own.dtype.size == 8 and 0 not in own.shape else INT64
    if role is Role.SHAPE:
        return own.dtype
    if role is Role.QUERY:  # The op rounds queries itself, after scaling any that would overflow.
        return FLOAT64
    shared: DType = node.op.literal_dtype(node.message) or partner or default_dtype(data)
    return shared
