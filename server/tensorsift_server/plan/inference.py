"""The planner's first pass: types every literal and every result, and so validates the program."""

from collections.abc import Mapping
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
    """The node's results, for symbolic operands or real ones."""
    found = node.op.infer(node.message, *operands)
    types: tuple[Type, ...] = (found,) if node.op.results == 1 else found
    for one in types:
        check_shape(one)
    return types


def typed_plan(program: Program, sources: Mapping[int, Source]) -> Plan:
    """A plan with a step for every node, and no decisions yet."""
    types = [sources[slot].type if slot in sources else None for slot in range(program.slots)]
    plan = Plan(program, types, set(sources).difference(program.stored.values()), [], [])
    for node in program.nodes:
        try:
            step = _step(plan, node, sources)
        except Error as error:
            raise node.locate(error) from None
        for slot, one in zip(node.outputs, step.types, strict=True):
            types[slot] = one
        plan.steps.append(step)
    return plan


def _step(plan: Plan, node: Node, sources: Mapping[int, Source]) -> Step:
    literal = [slot is not None and slot in sources and sources[slot].literal for slot in node.operands]
    operands, numbers = list(node.operands), []
    given: list[Any] = [None if slot is None else plan.types[slot] for slot in operands]
    data = [
        (one, free)
        for one, free, role in zip(given, literal, node.roles, strict=True)
        if one and role in _DATA
    ]
    partner = next((one.dtype for one, free in data if not free), None)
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
            dtype = _literal_dtype(node, at, given[at], partner, [one.dtype for one, _ in data])
            if dtype != given[at].dtype:
                given[at], operands[at] = Type(dtype, given[at].shape), len(plan.types)
                is_guess = role in _DATA and not (partner or node.op.literal_dtype(node.message))
                conversion = Conversion(slot, len(plan.types), dtype, node, field, is_guess)
                plan.conversions.append(conversion)
                plan.on_host.add(len(plan.types))
                plan.types.append(given[at])
    exact = all(is_known(one.shape if isinstance(one, Type) else [one]) for one in given)
    return Step(node, operands, given, infer_types(node, given), numbers, exact)


def _const_value(field: str, role: Role, given: Type, source: Source | None) -> int | Symbol:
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
        # uint64 holds indices that int64 cannot. They are out of bounds, and the op is the one to say so.
        return own.dtype if own.dtype.size == 8 and 0 not in own.shape else INT64
    if role is Role.SHAPE:
        return own.dtype
    if role is Role.QUERY:  # The op rounds them, once it has scaled any that would not fit.
        return FLOAT64
    shared: DType = node.op.literal_dtype(node.message) or partner or default_dtype(data)
    return shared
