"""Single instructions in inline assembly, for where LLVM cannot be persuaded."""

from collections.abc import Iterable

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, PointerType

_ASSEMBLY = "tvm_rnn_asm_"
_NEW_LINE = r"\0A\09"


def assembly(result: str, text: str, constraints: str, *operands: Expr) -> Expr:
    """One instruction, which LLVM gives registers to but leaves in its place among its kind.

    TIR has no inline assembly, so this calls a wrapper, whose name says all that `wrappers` needs to write it. Several
    outputs are the lanes of the result.
    """
    return tirx.call_extern(result, _ASSEMBLY + f"{text}|{constraints}".encode().hex() + f"_{result}", *operands)


def wrappers(functions: Iterable[tirx.PrimFunc]) -> str:
    """The definitions, in LLVM's own language, of the `assembly` in these functions."""
    calls: dict[str, Call] = {}

    def note(call: Call) -> None:
        if getattr(call.op, "name", "") == "tirx.call_extern" and call.args[0].value.startswith(_ASSEMBLY):
            calls.setdefault(call.args[0].value, call)

    for function in functions:
        tvm_ffi.structural_walk(function.body, (Call, note))
    return "".join(_wrapper(name, call) for name, call in calls.items())


def _wrapper(name: str, call: Call) -> str:
    text, constraints = bytes.fromhex(name.removeprefix(_ASSEMBLY).partition("_")[0]).decode().split("|")
    result = _llvm_type(call)
    operands = ", ".join(f"{_llvm_type(operand)} %a{number}" for number, operand in enumerate(call.args[1:]))
    run = f'asm sideeffect "{text.replace("; ", _NEW_LINE)}", "{constraints}"({operands})'
    if (outputs := constraints.count("=")) > 1:
        body = _gathering(run, result, outputs)
    elif outputs:
        body = f"%result = call {result} {run}\n ret {result} %result"
    else:
        body = f"call void {run}\n ret void"
    return f"define {result} @{name}({operands}) alwaysinline {{\n {body}\n}}\n"


def _gathering(run: str, vector: str, lanes: int) -> str:
    element = vector.split()[-1].removesuffix(">")
    outputs = "{" + ", ".join([element] * lanes) + "}"
    lines = [f"%outputs = call {outputs} {run}", f"%v0 = freeze {vector} poison"]
    for lane in range(lanes):
        lines.append(f"%e{lane} = extractvalue {outputs} %outputs, {lane}")
        lines.append(f"%v{lane + 1} = insertelement {vector} %v{lane}, {element} %e{lane}, i32 {lane}")
    return "\n ".join([*lines, f"ret {vector} %v{lanes}"])


def _llvm_type(value: Expr) -> str:
    if isinstance(value.ty, PointerType):
        return "ptr"
    scalar, _, lanes = str(value.ty.dtype).partition("x")
    element = {"float32": "float", "float16": "half"}.get(scalar, scalar.replace("int", "i"))
    return f"<{lanes} x {element}>" if lanes else element or "void"
