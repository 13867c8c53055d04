"""Python's arithmetic on a model's text, with no `eval` and no number that is slow to compute."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from bench.tau2.database import Rejected

MAX_LENGTH = 1000
MAX_BITS = 4096


def _power(base: Any, exponent: Any) -> Any:
    whole = isinstance(base, int) and isinstance(exponent, int)
    if whole and abs(base) > 1 and base.bit_length() * exponent > MAX_BITS:
        raise Rejected("The power is too large")
    return base**exponent


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_value(left), _value(right))
    raise Rejected("The expression is not arithmetic")


def evaluate(expression: str) -> float:
    """Raises Rejected, with Python's own message for bad syntax and division by zero."""
    if not set(expression) <= set("0123456789+-*/(). "):
        raise Rejected("Invalid characters in expression")
    if len(expression) > MAX_LENGTH:
        raise Rejected(f"The expression is longer than {MAX_LENGTH} characters")
    try:
        return float(_value(ast.parse(expression.lstrip(), "<string>", "eval").body))
    except (SyntaxError, ArithmeticError, TypeError) as error:
        raise Rejected(str(error)) from None
    except (RecursionError, MemoryError):
        raise Rejected("The expression is nested too deeply") from None
