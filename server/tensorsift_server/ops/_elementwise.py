"""The registry's entry for an op that is one instruction of an expression."""

from collections.abc import Callable
from typing import Any

from tensorsift_kernels.view import View
from tensorsift_server.ir.context import Context, Results
from tensorsift_server.ir.op import Op, Role, Sharding, always
from tensorsift_server.ir.terms import Term, evaluate


def elementwise_op(
    name: str, roles: dict[str, Role], infer: Any, term: Callable[..., Term], **traits: Any
) -> Op:
    """`term(op, context, *operands)` gives the op's result as a `Term`."""

    def run(op: object, cx: Context, results: Results, *operands: Any) -> View:
        return evaluate(cx, term(op, cx, *operands), cx.output(results))

    def defer(op: object, cx: Context, out: Any, *operands: Any) -> Term:
        result = term(op, cx, *operands)
        result.shape = out.shape
        return result

    defaults: dict[str, Any] = {
        "is_elementwise": always,
        "is_replayable": always,
        "sharding": Sharding.ELEMENTWISE,
        "run": run,
    }
    return Op(name, roles, infer, defer=defer, **defaults | traits)
