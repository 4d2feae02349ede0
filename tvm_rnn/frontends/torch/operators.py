"""Which of an exported graph's operators we compile, and which can be worked out beforehand."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from tvm import relax

from tvm_rnn.frontends.torch.recurrent import OPERATOR

# Those that keep their input's values, in export's shape and type for the result.
RESHAPES = """
    alias.default clone.default detach.default lift_fresh_copy.default squeeze.default squeeze.dim squeeze.dims
    unsqueeze.default view.default _unsafe_view.default _to_copy.default
""".split()  # noqa: SIM905

ARITHMETIC = {
    f"{name}.{overload}": op
    for name, op in {
        "add": relax.op.add,
        "sub": relax.op.subtract,
        "mul": relax.op.multiply,
        "div": relax.op.divide,
        "eq": relax.op.equal,
        "ne": relax.op.not_equal,
        "lt": relax.op.less,
        "le": relax.op.less_equal,
        "gt": relax.op.greater,
        "ge": relax.op.greater_equal,
        "maximum": relax.op.maximum,
        "minimum": relax.op.minimum,
    }.items()
    for overload in ("Tensor", "Scalar", "default")
}

# The importer's method for each operator that Relax lacks, leaves unchecked, or takes only with fixed sizes.
OWN = {
    "getitem": "_item_of",
    "amax.default": "_extreme",
    "amin.default": "_extreme",
    "cat.default": "_joined",
    "embedding.default": "_lookup",
    "expand.default": "_expanded",
    "full.default": "_filled",
    "full_like.default": "_filled",
    "index.Tensor": "_indexed",
    "index_select.default": "_taken",
    "layer_norm.default": "_normalised",
    "linear.default": "_product",
    "recurrent.default": "_recurrent",
    "select.int": "_selected",
    "slice.Tensor": "_sliced",
    "split_with_sizes.default": "_pieces",
    "where.self": "_choice",
}

_FROM_RELAX = """
    abs.default atan.default ceil.default clamp.default cos.default erf.default exp.default floor.default
    gelu.default hardtanh.default leaky_relu.default log.default log10.default log1p.default log2.default neg.default
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal.default relu.default round.default rsqrt.default sigmoid.default
    sign.default sin.default sqrt.default tanh.default logical_not.default logical_and.default logical_or.default
    bitwise_not.default bitwise_and.Tensor bitwise_or.Tensor _softmax.default _log_softmax.default
    addmm.default bmm.default matmul.default mm.default convolution.default constant_pad_nd.default
    _native_batch_norm_legit_no_training.default
    avg_pool1d.default avg_pool2d.default max_pool2d_with_indices.default
    argmax.default argmin.default mean.default mean.dim sum.dim_IntList
    arange.start_step flip.default permute.default repeat.default
""".split()  # noqa: SIM905

_SUPPORTED = {*RESHAPES, *ARITHMETIC, *OWN, *_FROM_RELAX}
_MOVES = (*RESHAPES, "slice.Tensor", "select.int", "expand.default", "permute.default", "repeat.default")
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)


def operator_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def label(node: Node) -> str:
    """The path of the submodule that a node comes from, or else its own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1].partition(".")[2] if paths else "") or node.name


def constants(program: ExportedProgram) -> dict[Node, Any]:
    """The weights, and everything that follows from them alone."""
    stored = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
    weights, known = {spec.arg.name: stored[spec.target].detach() for spec in specs}, {}
    for node in program.graph.nodes:
        if node.name in weights:
            known[node] = weights[node.name]
        elif node.op == "call_function" and all(source in known for source in node.all_input_nodes):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not is_random and node.target is not OPERATOR:
                known[node] = node.target(*map_arg(node.args, known.get), **map_arg(node.kwargs, known.get))
    return known


def computed(program: ExportedProgram, known: Mapping[Node, Any]) -> list[Node]:
    """The operators that the outputs need at run time, then the output node. Sizes need none."""
    needed = {program.graph.output_node()}
    for node in reversed(program.graph.nodes):
        if node in needed:
            sources = [source for source in node.all_input_nodes if source not in known]
            needed.update(source for source in sources if not _is_size(source))
    return [node for node in program.graph.nodes if node in needed and node.op in ("call_function", "output")]


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def is_zero(node: Node, known: Mapping[Node, Any]) -> bool:
    if node in known:
        return not known[node].any()
    if operator_name(node) in _MOVES:
        return is_zero(node.args[0], known)
    return operator_name(node) in ("full.default", "full_like.default") and node.args[1] == 0


def unsupported(program: ExportedProgram) -> Iterator[tuple[str, str]]:
    known = constants(program)
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            yield "in-place update of a buffer or input", str(spec.target)
    for node in computed(program, known)[:-1]:
        if reason := _obstacle(node, known):
            yield reason, label(node)


def _obstacle(node: Node, known: Mapping[Node, Any]) -> str | None:
    name = operator_name(node)
    title, result = name.removesuffix(".default"), node.meta.get("val")
    if name not in _SUPPORTED:
        return title
    if isinstance(result, torch.Tensor) and result.dtype not in _TYPES:
        return f"{title} in {result.dtype}"
    if name == "max_pool2d_with_indices.default" and any(user.args[1] and user.users for user in node.users):
        return "max pooling that returns indices"
    if name == "avg_pool2d.default" and any(node.args[6:]):
        return f"{title} with divisor_override"
    if name == "index.Tensor":
        *whole_axes, index = node.args[1]
        if any(whole_axes) or index is None or index.meta["val"].dtype == torch.bool:
            return "index by a mask or by several tensors"
    if node.target is OPERATOR and any(weight not in known for weight in node.args[2]):
        return "recurrent layer with weights that depend on the inputs"
    return None
