"""The expression graph. Nodes are interned, so equal subexpressions are one object and are computed once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from weakref import WeakValueDictionary

from qlib_film.expressions.kernels import Opcode

# A window that holds any stock's whole history.
UNBOUNDED = 1 << 15


class Source(Enum):
    """The nodes that the engine evaluates outside a program, and passes to it as inputs."""

    FIELD = auto()  # detail: the field's name
    TRADED = auto()  # its input, evaluated on the stock's traded days
    QLIB_OPERATOR = auto()  # detail: a QlibCall
    CROSS_SECTION = auto()  # detail: the function of (days, stocks) arrays
    INSTRUMENT = auto()  # detail: the code for which its input is evaluated
    MARKET = auto()  # its input, which is equal for all stocks and is evaluated once


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """A series of float64. Create one with `make_node`."""

    operation: Opcode | Source
    inputs: tuple["Node", ...]
    lag: int
    value: float
    detail: Hashable
    has_cross_section: bool

    def __add__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.ADD, self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.SUBTRACT, self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.MULTIPLY, self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.DIVIDE, self, other)

    def __neg__(self) -> "Node":
        return self * -1

    def __abs__(self) -> "Node":
        return make_node(Opcode.ABS, self)

    def __lt__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.LESS, self, other)

    def __gt__(self, other: "Node | float") -> "Node":
        return make_node(Opcode.LESS, other, self)


_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def make_node(
    operation: Opcode | Source, *inputs: Node | float, lag: int = 0, value: float = 0.0, detail: Hashable = None
) -> Node:
    """Return the node with these attributes. A number among `inputs` becomes a constant series."""
    nodes = tuple([item if isinstance(item, Node) else make_constant(item) for item in inputs])
    key = operation, nodes, lag, float(value).hex(), detail
    if (node := _NODES.get(key)) is None:
        has_cross_section = operation is Source.CROSS_SECTION or any(item.has_cross_section for item in nodes)
        node = _NODES[key] = Node(operation, nodes, lag, value, detail, has_cross_section)
    return node


def make_constant(value: float) -> Node:
    return make_node(Opcode.FILL, value=value)


def select(condition: Node, if_true: Node | float, if_false: Node | float = float("nan")) -> Node:
    """Return `if_true` where `condition` is not 0; NaN counts as true, as in `np.where`."""
    return make_node(Opcode.WHERE, condition, if_true, if_false)


def is_equal(left: Node, right: Node | float) -> Node:
    return make_node(Opcode.EQUAL, left, right)


def is_finite(x: Node) -> Node:
    return make_node(Opcode.IS_FINITE, x)


def fill_missing(x: Node, value: float) -> Node:
    """Replace NaN and infinities with `value`."""
    return make_node(Opcode.FINITE_OR, x, value=value)


def compute_sqrt(x: Node) -> Node:
    return make_node(Opcode.SQRT, x)


def sort_topologically(roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Return each node after its inputs, depth first. The inputs of a leaf are not visited."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_expanded = stack.pop()
        if node in ordered:
            continue
        if is_expanded or is_leaf(node):
            ordered[node] = None
        else:
            stack.append((node, True))
            stack.extend((item, False) for item in reversed(node.inputs))
    return list(ordered)


def list_cross_sections(root: Node) -> list[Node]:
    nodes = sort_topologically([root], lambda node: not node.has_cross_section)
    return [node for node in nodes if node.operation is Source.CROSS_SECTION]
