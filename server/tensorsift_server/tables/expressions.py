"""Compiles `where` and `boost`, a subset of Python's expressions. They are parsed, and never evaluated."""

import ast
import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import tensorsift as ts
from tensorsift import InvalidArgument
from tensorsift_server.errors import quoted
from tensorsift_server.tables import terms
from tensorsift_server.tables.layout import Schema, listed
from tensorsift_server.tables.terms import Mask, Term, TermError

MAX_BYTES, MAX_DEPTH = 4096, 64

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_RELATIONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
#: Each function, and how many arguments it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Term], int]] = {
    "abs": (functools.partial(terms.computed, abs, abs), 1),
    "sqrt": (functools.partial(terms.computed, ts.sqrt, np.sqrt), 1),
    "exp": (functools.partial(terms.computed, ts.exp, np.exp), 1),
    "log": (functools.partial(terms.computed, ts.log, np.log), 1),
    "min": (functools.partial(terms.computed, ts.minimum, np.minimum), 2),
    "max": (functools.partial(terms.computed, ts.maximum, np.maximum), 2),
    "len": (terms.length, 1),
    "overlaps": (terms.overlapping, 2),
}
_SUPPORTED = f"comparisons, `and`, `or`, `not`, `in`, `is None`, + - * /, `if`, col, {', '.join(_FUNCTIONS)}"

# Python's parser would log a warning for each odd escape or number in a caller's text.
_FILE = "<expression>"
warnings.filterwarnings("ignore", module=_FILE)


def compile_filter(text: str, schema: Schema, params: Mapping[str, Any]) -> Mask:
    """The rows for which the condition is true, and so not false or null."""
    expression = _Expression("where", text, schema, params)
    return expression.known_to_be(expression.root, True)


def compile_boost(text: str, schema: Schema, params: Mapping[str, Any]) -> Any:
    """A float64 for each row, or one for all, with 0 in place of null and NaN."""
    expression = _Expression("boost", text, schema, params)
    boost = expression.at(expression.root, terms.as_float, expression.term(expression.root))
    is_number = boost.value == boost.value if not boost.is_constant else not np.isnan(boost.value)
    return terms.chosen(
        terms.both(is_number, boost.valid), boost._replace(valid=True), terms.constant(0.0)
    ).value


class _Expression:
    """One parsed expression. Every error names the field and a position in it."""

    def __init__(self, field: str, text: str, schema: Schema, params: Mapping[str, Any]) -> None:
        self._field, self._schema, self._params = field, schema, params
        if (nbytes := len(text.encode())) > MAX_BYTES:
            problem = (
                f"{field} has {nbytes:,} bytes, and the limit is {MAX_BYTES:,}; pass long lists as params"
            )
            raise InvalidArgument("EXPRESSION_TOO_LARGE", problem)
        # Python takes leading space, or a line break, only within brackets.
        self._opening = "(" if text[:1].isspace() or "\n" in text or "\r" in text else ""
        self._source = f"({text}\n)" if self._opening else text
        self._lines = self._source.encode().splitlines(keepends=True)
        self._terms: dict[ast.AST, Term] = {}
        self.root = self._parse()

    def _parse(self) -> ast.expr:
        too_deep = InvalidArgument(
            "EXPRESSION_TOO_LARGE", f"{self._field} is nested more than {MAX_DEPTH} levels deep"
        )
        try:
            root = ast.parse(self._source, _FILE, "eval").body
        except SyntaxError as error:
            before = b"".join(self._lines[: (error.lineno or 1) - 1]).decode()
            position = len(before) + error.offset - 1 if error.offset else len(self._source.rstrip())
            raise self._error(
                position, f"{error.msg}. The syntax is Python's, as in \"a == 1 and b != 'x'\""
            ) from None
        except ValueError:
            raise self._error(max(self._source.find("\0"), 0), "this character cannot be used") from None
        except (RecursionError, MemoryError):
            raise too_deep from None
        level: list[ast.AST] = [root]
        for _ in range(MAX_DEPTH):
            level = [
                child for node in level for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)
            ]
            if not level:
                return root
        raise too_deep

    def _error(self, position: int, problem: str, reason: str = "BAD_EXPRESSION") -> InvalidArgument:
        near = self._source[position:].partition("\n")[0][:30]
        place = f"position {max(position - len(self._opening), 0)}" + (f", {quoted(near)}" if near else "")
        return InvalidArgument(reason, f"{self._field}, at {place}: {problem}")

    def _error_at(self, node: ast.expr, problem: str, reason: str = "BAD_EXPRESSION") -> InvalidArgument:
        before = b"".join(self._lines[: node.lineno - 1]) + self._lines[node.lineno - 1][: node.col_offset]
        return self._error(len(before.decode(errors="replace")), problem, reason)

    def at(self, node: ast.expr, operation: Callable[..., Any], *operands: Any) -> Any:
        """Apply an operation of `terms`, and locate its error."""
        try:
            return operation(*operands)
        except TermError as error:
            raise self._error_at(node, str(error)) from None
        except InvalidArgument as error:
            if error.reason == "BAD_OPERAND":  # The SDK was misused, which is no fault of the text.
                raise
            is_unknown = error.reason == "UNKNOWN_COLUMN"
            raise self._error_at(
                node, error.message, error.reason if is_unknown else "BAD_EXPRESSION"
            ) from None

    def known_to_be(self, node: ast.expr, truth: bool) -> Mask:
        """Where the condition has this truth. Asking for one side alone is all that SQL's logic needs."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.known_to_be(node.operand, not truth)
        if isinstance(node, ast.BoolOp):
            masks = [self.known_to_be(value, truth) for value in node.values]
            needs_all = isinstance(node.op, ast.And)
        elif isinstance(node, ast.Compare) and len(node.ops) > 1:
            masks, needs_all = [terms.known_to_be(link, truth) for link in self._links(node)], True
        else:
            return self.at(node, terms.known_to_be, self.term(node), truth)  # type: ignore[no-any-return]
        return functools.reduce(terms.both if needs_all == truth else terms.either, masks)

    def term(self, node: ast.expr) -> Term:
        if node not in self._terms:  # Both truths of a condition may be asked for, at each level.
            self._terms[node] = self._compile(node)
        return self._terms[node]

    def _compile(self, node: ast.expr) -> Term:
        operation: Callable[..., Term]
        operands: list[Any]
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str() as value):
                if isinstance(value, str) and value.encode(errors="replace").decode() != value:
                    raise self._error_at(node, "the string has a lone surrogate, which is not Unicode")
                operation, operands = terms.constant, [value]
            case ast.Name():
                return self._named(node)
            case ast.Call(func=ast.Name(id="col"), args=[ast.Constant(value=str() as name)], keywords=[]):
                operation = terms.of_column
                operands = [self._schema, self.at(node, self._schema.column, name)]
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
                operation, count = _FUNCTIONS[name]
                if len(operands := list(map(self.term, node.args))) != count:
                    raise self._error_at(node, f"{name} takes {count} argument{'s' * (count > 1)}")
            case ast.List() | ast.Tuple() | ast.Set():
                operation, operands = terms.constant_list, [list(map(self.term, node.elts))]
            case ast.Compare(ops=[_]):
                return self._links(node)[0]
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                is_true = self.known_to_be(node, True)
                return Term(terms.BOOL, is_true, terms.either(is_true, self.known_to_be(node, False)))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as whole)):  # It stays exact.
                operation, operands = terms.constant, [-whole]
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
                signed = operator.neg if isinstance(sign, ast.USub) else lambda x: x
                operation, operands = terms.computed, [signed, signed, self.term(node.operand)]
            case ast.BinOp() if function := _ARITHMETIC.get(type(node.op)):
                operation = terms.computed
                operands = [function, function, self.term(node.left), self.term(node.right)]
            case ast.IfExp():
                operation = terms.chosen
                operands = [self.known_to_be(node.test, True), self.term(node.body), self.term(node.orelse)]
            case _:
                raise self._error_at(node, f"this is not supported; use {_SUPPORTED}")
        return self.at(node, operation, *operands)  # type: ignore[no-any-return]

    def _named(self, node: ast.Name) -> Term:
        """The name is taken as it was written, since Python's parser turns 'µ' into 'μ'."""
        name = self._lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode(errors="replace")
        column = self._schema.columns.get(name)
        if column and name in self._params:
            raise self._error_at(node, f"{quoted(name)} is both a column and a param; rename the param")
        if column:
            return self.at(node, terms.of_column, self._schema, column)  # type: ignore[no-any-return]
        if name not in self._params:
            problem = (
                f"no column or param is named {quoted(name)}; the columns are {listed(self._schema.columns)}"
            )
            raise self._error_at(node, f"{problem}. Put a string in quotes", "UNKNOWN_COLUMN")
        return terms.constant(self._params[name])

    def _links(self, node: ast.Compare) -> list[Term]:
        """Each comparison of a chain, such as `1 < x <= 5`."""
        links = []
        for left, test, right in zip(
            [node.left, *node.comparators], node.ops, node.comparators, strict=False
        ):
            x, y = self.term(left), self.term(right)
            has_none = [isinstance(side, ast.Constant) and side.value is None for side in (left, right)]
            if isinstance(test, ast.Is | ast.IsNot):
                if not has_none[1]:
                    raise self._error_at(right, "`is` takes only None; use ==")
                link = Term(terms.BOOL, terms.negated(x.valid) if isinstance(test, ast.Is) else x.valid)
            elif any(has_none):
                raise self._error_at(left, "a comparison with None is never true; use `is None`")
            elif isinstance(test, ast.In | ast.NotIn):
                link = self.at(left, terms.contained, x, y)
                if isinstance(test, ast.NotIn) and link is not terms.NULL:
                    link = link._replace(value=terms.negated(link.value))
            else:
                link = self.at(left, terms.compared, _RELATIONS[type(test)], x, y)
            links.append(link)
        return links
