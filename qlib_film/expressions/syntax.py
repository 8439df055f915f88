"""Read an expression's text into a tree. Qlib's syntax is Python's, with `$` before a field; nothing is executed."""

import ast
import operator
import re
from dataclasses import dataclass, field
from typing import Any

from qlib_film.errors import InputError

MAX_LENGTH, MAX_DEPTH = 20_000, 100

# Qlib allows four Chinese punctuation marks in a field's name.
_NAME = re.compile(r"\$\$?[\w\u3001\uff1a\uff08\uff09]+|\w*[^\W\x00-\x7f]\w*")
_INVALID_CHARACTER = re.compile(r"""[^\w\s.,()+\-*/<>=!&|~'"]|[^\x00-\x7f]""")
_OPERATOR_NAMES: dict[type, str] = {
    **{ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Power"},
    **{ast.BitAnd: "And", ast.BitOr: "Or", ast.USub: "Neg", ast.Invert: "Not"},
    **{ast.Gt: "Gt", ast.GtE: "Ge", ast.Lt: "Lt", ast.LtE: "Le", ast.Eq: "Eq", ast.NotEq: "Ne"},
}
_CONSTANT_FOLDS: dict[str, Any] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv},
    **{"Power": lambda base, exponent: float(base) ** exponent, "Neg": operator.neg},
}


class ExpressionError(InputError):
    """An invalid expression. The message quotes it and gives the position, counted from 1."""

    @classmethod
    def at_offset(cls, text: str, offset: int, reason: str) -> "ExpressionError":
        excerpt = text if len(text) <= 120 else f"...{text[max(offset - 40, 0) : offset + 40]}..."
        return cls(f"Invalid expression {excerpt!r} at position {offset + 1}: {reason}.")


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """An operator with its arguments, or a name if `arguments` is None. An argument is a Call, a number or a string."""

    name: str
    offset: int
    arguments: list[Any] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)


def parse_syntax(text: str) -> Any:
    """Return a Call, or a number for a constant expression."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError.at_offset(
            text, MAX_LENGTH, f"it has {len(text):,} characters; the limit is {MAX_LENGTH:,}"
        )
    # Substitutes have the same length and are ASCII, so the tree's offsets index `text`.
    source = re.sub(r"\s", " ", _NAME.sub(lambda match: "_" * len(match[0]), text))
    if invalid := _INVALID_CHARACTER.search(source):
        raise ExpressionError.at_offset(text, invalid.start(), f"unexpected character {invalid[0]!r}")
    indent = len(source) - len(source.lstrip())
    try:
        tree = ast.parse(source[indent:], mode="eval")
    except SyntaxError as error:
        offset = indent + error.offset - 1 if error.offset else len(text)
        raise ExpressionError.at_offset(text, offset, error.msg.rstrip(".")) from None
    except (RecursionError, MemoryError):
        raise ExpressionError.at_offset(text, 0, f"it is nested more than {MAX_DEPTH} deep") from None
    return _TreeReader(text, indent).read(tree.body, 0)


@dataclass(frozen=True)
class _TreeReader:
    text: str
    indent: int

    def _get_text(self, node: ast.expr) -> str:
        return self.text[self.indent + node.col_offset : self.indent + (node.end_col_offset or 0)]

    def _make_error(self, node: ast.expr, reason: str) -> ExpressionError:
        return ExpressionError.at_offset(self.text, self.indent + node.col_offset, reason)

    def _make_call(self, node: ast.expr, symbol: ast.AST, arguments: list[Any]) -> Any:
        if (name := _OPERATOR_NAMES.get(type(symbol))) is None:
            raise self._make_error(node, "expected one of the operators + - * / ** & | ~ < <= > >= == !=")
        if name not in _CONSTANT_FOLDS or not all(isinstance(argument, int | float) for argument in arguments):
            return Call(name, self.indent + node.col_offset, arguments)
        try:
            return self._check_number(node, _CONSTANT_FOLDS[name](*arguments))
        except ArithmeticError:
            raise self._make_error(node, "the constant has no finite value") from None

    def _check_number(self, node: ast.expr, value: Any) -> float:
        if not isinstance(value, int | float) or (isinstance(value, int) and value.bit_length() > 1000):
            raise self._make_error(node, "expected a real number below 1e300")
        return value

    def read(self, node: ast.expr, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self._make_error(node, f"it is nested more than {MAX_DEPTH} deep")
        match node:
            case ast.Constant(value=str()):
                return self._get_text(node).strip("'\"")
            case ast.Constant():
                return self._check_number(node, node.value)
            case ast.Name():
                return Call(self._get_text(node), self.indent + node.col_offset)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.read(node.operand, depth + 1)
            case ast.UnaryOp():
                return self._make_call(node, node.op, [self.read(node.operand, depth + 1)])
            case ast.BinOp():
                # A long sum is a left-deep chain, which is read without recursion and counts as one level.
                chain = [node]
                while isinstance(chain[-1].left, ast.BinOp):
                    chain.append(chain[-1].left)
                result = self.read(chain[-1].left, depth + 1)
                for link in reversed(chain):
                    result = self._make_call(link, link.op, [result, self.read(link.right, depth + 1)])
                return result
            case ast.Compare(ops=[symbol], comparators=[right]):
                return self._make_call(node, symbol, [self.read(node.left, depth + 1), self.read(right, depth + 1)])
            case ast.Compare() | ast.BoolOp():
                raise self._make_error(node, "join conditions with & or |, each in parentheses: (a < b) & (b < c)")
            case ast.Call(func=ast.Name() as function) if all(keyword.arg for keyword in node.keywords):
                arguments = [self.read(argument, depth + 1) for argument in node.args]
                keywords = {str(keyword.arg): self.read(keyword.value, depth + 1) for keyword in node.keywords}
                return Call(self._get_text(function), self.indent + node.col_offset, arguments, keywords)
        raise self._make_error(node, "expected a field, a number, a name or an operator")
