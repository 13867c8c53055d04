"""Compiles a script so that it has a result: its last expression, or a top-level `return`."""

import ast
from types import CodeType
from typing import Any

RESULT = "_tc_result"


class Return(BaseException):
    """A top-level `return`."""


def _call(name: str, argument: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(name), [argument])


class _TopLevel(ast.NodeTransformer):
    """Rewrites the statements outside any function or class."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        return super().visit(node)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = _call("_tc_Return", node.value or ast.Constant(None))
        return ast.fix_missing_locations(ast.copy_location(ast.Raise(value), node))

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        if node.handlers:  # A bare `except:` must not catch a `return`.
            node.handlers.insert(0, ast.ExceptHandler(ast.Name("_tc_Return"), None, [ast.Raise()]))
        return ast.fix_missing_locations(node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Call):  # `main()`, where `await main()` was meant.
            node.value = ast.copy_location(_call("_tc_finish", node.value), node)
            ast.copy_location(node.value.func, node)
        return node


def _last_block(tree: ast.Module) -> list[ast.stmt]:
    """The script's statements, or those of the `__main__` guard that ends it."""
    last = tree.body[-1] if tree.body else None
    match last:
        case ast.If(
            ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), _, []
        ):
            return last.body
    return tree.body


def compile_script(code: str, filename: str, last_at: int | None = None) -> CodeType:
    """Raises SyntaxError, or MemoryError or RecursionError for what nests too deeply.

    `last_at` is where the last expression starts, if the host found that and no `return`.
    """
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if last_at is not None and "async" not in code:  # Half the cost of editing the AST.
        code = f"{code[:last_at]}{RESULT} = {code[last_at:]}"
        return compile(code, filename, "exec", flags, dont_inherit=True)
    tree = compile(code, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    body = _last_block(tree)
    if body and type(last := body[-1]) is ast.Expr:
        target = ast.copy_location(ast.Name(RESULT, ast.Store()), last)
        body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
    if "return" in code or "async" in code:
        _TopLevel().visit(tree)
    return compile(tree, filename, "exec", flags, dont_inherit=True)
