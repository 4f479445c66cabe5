"""Reading an expression in parameter names. The text is parsed, and never run."""

import ast
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from unitlik.errors import suggestion

MAX_LENGTH = 20_000
MAX_DEPTH = 200

# Each takes complex arguments too, which is how gradients come out exact.
FUNCTIONS: Mapping[str, Any] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "expit": lambda x: np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "logit": lambda x: np.log(x / (1 - x)),
    "from_odds": lambda x: x / (1 + x),
    "ndtr": special.ndtr,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "arctan": np.arctan,
    "abs": lambda x: np.where(x.real < 0, -x, x),
}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.])")
_CALL = re.compile(r"(?:np\.|numpy\.|math\.)?(\w+)\s*\(")
_WORD = re.compile(r"(?:[\w.:]|\[[^\]]*\]|\([^()]*\))+")


class Node(NamedTuple):
    """A number, a parameter's position, or an operator or function with its arguments."""

    kind: str
    arguments: tuple[Any, ...]


def number(value: float) -> Node:
    return Node("number", (float(value),))


def evaluate(node: Node, theta: Any) -> Any:
    """Evaluate an expression at parameters (..., p), which may be complex."""
    if node.kind == "number":
        return np.float64(node.arguments[0])
    if node.kind == "parameter":
        return theta[..., node.arguments[0]]
    operations = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
    return (operations.get(node.kind) or FUNCTIONS[node.kind])(*(evaluate(each, theta) for each in node.arguments))


def mentions(node: Node) -> list[int]:
    """Return the parameters in an expression, in the order in which it first names them."""
    if node.kind in ("number", "parameter"):
        return list(node.arguments) if node.kind == "parameter" else []
    return list(dict.fromkeys(each for argument in node.arguments for each in mentions(argument)))


def parse(text: str, names: Sequence[str], derived: Mapping[str, str]) -> Node:
    """Parse arithmetic in parameter names, which are written as printed or between backticks."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A focus may be {MAX_LENGTH:,} characters long at most. Pass a callable instead.")
    python, found = _substitute(text, [*names, *derived])
    leaves = [
        Node("parameter", (names.index(name),)) if name in names else parse(derived[name], names, {}) for name in found
    ]
    try:
        return _convert(ast.parse(python.strip(), mode="eval").body, leaves, 0)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"The focus {text[:200]!r} is not an expression that unitlik can read, or is nested more than "
            f"{MAX_DEPTH} deep. Use parameter names, numbers, + - * / **, brackets and these functions of "
            f"one argument: {', '.join(FUNCTIONS)}. For anything else, pass a callable."
        ) from error


def _plain(text: str) -> str:
    """Return text in one form, whichever way its accents and quotation marks were typed."""
    return unicodedata.normalize("NFC", text).replace('"', "'")


def _substitute(text: str, names: Sequence[str]) -> tuple[str, list[str]]:
    """Replace each name by a Python identifier, and check every other word."""
    known = {_plain(name): name for name in names}
    # Spaces inside a name may differ from the printed form: I(x**2) is I(x ** 2).
    squeezed = {"".join(plain.split()): name for plain, name in reversed(known.items())}
    longest = max(map(len, squeezed))
    plain, place = _plain(text), 0
    pieces: list[str] = []
    found: list[str] = []
    while place < len(plain):
        if plain[place].isspace():
            pieces.append(" ")
            place += 1
            continue
        name, end = _name_at(plain, place, known, squeezed, longest)
        call, literal = _CALL.match(plain, place), _NUMBER.match(plain, place)
        if literal and literal.end() >= end:
            pieces.append(repr(float(literal.group())))
            end = literal.end()
        elif call and call.group(1) in FUNCTIONS and call.end() > end:
            pieces.append(f"{call.group(1)}(")
            end = call.end()
        elif name is not None:
            pieces.append(f" _{len(found)} ")
            found.append(name)
        elif plain[place] in "+-*/()^":
            pieces.append(plain[place].replace("^", "**"))
            end = place + 1
        else:
            word = _WORD.match(plain, place + (plain[place] == "`"))
            unknown = word.group() if word else plain[place]
            where = "" if unknown == plain.strip() else f" (in the focus {text[:200]!r})"
            raise ValueError(f"The fit has no parameter {unknown!r}{where}. {suggestion(unknown, names)}")
        place = end
    return "".join(pieces), found


def _name_at(
    text: str, place: int, known: Mapping[str, str], squeezed: Mapping[str, str], longest: int
) -> tuple[str | None, int]:
    """Return the longest whole name that starts here, and where it ends."""
    if text[place] == "`":
        end = text.find("`", place + 1)
        name = known.get(text[place + 1 : end]) if end > 0 else None
        return name, place if name is None else end + 1
    best: tuple[str | None, int] = (None, place)
    letters = ""
    for end in range(place + 1, len(text) + 1):
        if text[end - 1].isspace():
            continue
        letters += text[end - 1]
        if len(letters) > longest:
            break
        if letters in squeezed and not re.match(r"[\w.:\[]", text[end : end + 1]):
            best = known.get(text[place:end], squeezed[letters]), end
    return best


def _convert(tree: ast.expr, leaves: Sequence[Node], depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise RecursionError
    match tree:
        case ast.Constant(value=float() as value):
            return number(value)
        case ast.Name(id=name) if name[1:].isdigit():
            return leaves[int(name[1:])]
        case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign, operand=operand):
            kind, arguments = "*", [ast.Constant(-1.0 if isinstance(sign, ast.USub) else 1.0), operand]
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            kind, arguments = _OPERATORS[type(operator)], [left, right]
        case ast.Call(func=ast.Name(id=name), args=[argument]) if name in FUNCTIONS:
            kind, arguments = name, [argument]
        case _:
            raise SyntaxError
    node = Node(kind, tuple(_convert(each, leaves, depth + 1) for each in arguments))
    return number(evaluate(node, None)) if all(each.kind == "number" for each in node.arguments) else node
