"""Brings the operands of arithmetic into line for Relax, and converts what it gets wrong for free sizes."""

from collections import Counter

from tvm import te, tirx
from tvm.ir import Expr

from tvm_rnn.frontends.common import division_operands
from tvm_rnn.frontends.onnx.node import Node, UnsupportedError
from tvm_rnn.frontends.onnx.sizes import assumed, broadcast, common
from tvm_rnn.model.graph import Dim

_BLOCK = 32
_BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min
    Mod Mul Or PRelu Pow Sub Sum Where Xor""".split()  # noqa: SIM905
)


def operands(node: Node) -> list[Expr | None]:
    """A node's inputs, with one name for the sizes that must be equal."""
    operator, tensors = node.proto.op_type, [node.tensor(position) for position in range(len(node.inputs))]
    for position, shape in enumerate(_agreed_shapes(node)):
        tensors[position] = assumed(node.graph, tensors[position], shape)
    dtype = str(tensors[0].ty.dtype)
    if operator == "Pow":
        if not dtype.startswith("float"):
            raise UnsupportedError("of integers")
        tensors[1] = node.cast(1, dtype) if str(tensors[1].ty.dtype) != dtype else tensors[1]
    if operator == "Mod" and "int" not in dtype:
        raise UnsupportedError("of real numbers")
    if operator in ("Div", "Mod"):
        tensors[:] = division_operands(node.graph, node.proto.input[1], *tensors)
    return tensors


def _agreed_shapes(node: Node) -> list[list[Dim]]:
    operator = node.proto.op_type
    shapes = [node.shape(position) for position, value in enumerate(node.inputs) if value is not None]
    if operator in _BROADCASTING | {"LayerNormalization", "RMSNormalization"}:
        return broadcast(shapes)
    if operator == "Concat":
        joined = node.attributes["axis"] % len(shapes[0])
        shared = [common(sizes) for sizes in zip(*shapes, strict=True)]
        return [[*shared[:joined], shape[joined], *shared[joined + 1 :]] for shape in shapes]
    if operator == "MatMul":
        (a, b), inner = shapes, -min(len(shapes[1]), 2)
        a[:-2], b[:-2] = broadcast([a[:-2], b[:-2]])
        a[-1] = b[inner] = common([a[-1], b[inner]])
    elif operator == "Gemm" and len(shapes[0]) == 2:
        (a, b, *added), left, right = shapes, 1 - node.attributes.get("transA", 0), node.attributes.get("transB", 0)
        a[left] = b[right] = common([a[left], b[right]])
        (a[1 - left], b[1 - right]), *shapes[2:] = broadcast([[a[1 - left], b[1 - right]], *added])
    elif operator in ("BatchNormalization", "InstanceNormalization"):
        shapes[0][1] = shapes[1][0] = common([shapes[0][1], shapes[1][0]])
    else:
        return []
    return shapes


def cumulative_sum(node: Node) -> list[Expr]:
    """Sums whole blocks first, since a reduction cannot use its neighbour's result."""
    axis, skipped = node.sizes(1)[0] % len(node.shape(0)), 1 if node.attributes.get("exclusive") else 0

    def summed(x: te.Tensor) -> te.Tensor:
        size, zero = x.shape[axis], tirx.const(0, x.dtype)
        shape = [*x.shape[:axis], size // _BLOCK + 1, *x.shape[axis + 1 :]]

        def turned(at: Expr) -> Expr:
            return size - 1 - at if node.attributes.get("reverse") else at

        def moved(i: tuple[Expr, ...], at: Expr) -> tuple[Expr, ...]:
            return (*i[:axis], at, *i[axis + 1 :])

        def within(i: tuple[Expr, ...], block: Expr, end: Expr) -> Expr:
            at = block * _BLOCK + (j := te.reduce_axis((0, _BLOCK), "j"))
            return te.sum(tirx.if_then_else(at < end, x[moved(i, turned(at))], zero), j)

        blocks, b = te.compute(shape, lambda *i: within(i, i[axis], size)), te.reduce_axis((0, shape[axis]), "b")
        before = te.compute(shape, lambda *i: te.sum(tirx.Select(b.var < i[axis], blocks[moved(i, b)], zero), b))
        rest = te.compute(x.shape, lambda *i: within(i, turned(i[axis]) // _BLOCK, turned(i[axis]) + 1 - skipped))
        return te.compute(x.shape, lambda *i: before[moved(i, turned(i[axis]) // _BLOCK)] + rest[i])

    return [node.graph.builder.emit_te(summed, node.tensor(0))]


def einsum(node: Node) -> list[Expr]:
    shapes = [node.shape(position) for position in range(len(node.inputs))]
    terms, result = _subscripts(node.text("equation", ""), [len(shape) for shape in shapes])
    found: dict[str, list[Dim]] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            found.setdefault(letter, []).append(size)
    agreed = {letter: iter(broadcast([[size] for size in sizes])) for letter, sizes in found.items()}
    tensors = [
        assumed(node.graph, node.tensor(position), [next(agreed[letter])[0] for letter in term])
        for position, term in enumerate(terms)
    ]

    def summed(*xs: te.Tensor) -> te.Tensor:
        def is_one(size: Expr) -> bool:
            return isinstance(size, tirx.IntImm) and int(size) == 1

        axes = [pair for term, x in zip(terms, xs, strict=True) for pair in zip(term, x.shape, strict=True)]
        sizes = dict(axes) | {letter: size for letter, size in axes if not is_one(size)}
        inner = {letter: te.reduce_axis((0, size), "k") for letter, size in sizes.items() if letter not in result}

        def element(*i: Expr) -> Expr:
            at, product = dict(zip(result, i, strict=True)) | inner, None
            for term, x in zip(terms, xs, strict=True):
                factor = x(*(0 if is_one(size) else at[letter] for letter, size in zip(term, x.shape, strict=True)))
                product = factor if product is None else product * factor
            return te.sum(product, list(inner.values())) if inner else product

        return te.compute([sizes[letter] for letter in result], element, "einsum")

    return [node.graph.builder.emit_te(summed, *tensors)]


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. Digits stand for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, rank in zip(left.split(","), ranks, strict=True):
        digits = "".join(map(str, reversed(range(rank - len(term.replace("...", ""))))))
        terms.append(term.replace("...", digits))
        widest = max(widest, digits, key=len)
    if not arrow:
        result = "..." + "".join(sorted(c for c, count in Counter(left).items() if count == 1 and c.isalpha()))
    return terms, result.replace("...", widest)
