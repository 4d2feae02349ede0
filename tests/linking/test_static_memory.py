"""The constants in a microcontroller's header, against its functions and the stack that they really take."""

import itertools

import numpy as np
import pytest

import tvm_rnn
from tests.linking import firmware
from tests.support import onnx_models
from tests.support.reference import Layer
from tvm_rnn.cli import main
from tvm_rnn.compiler.linking.bare import listing, sizing, stack
from tvm_rnn.compiler.linking.bare.formulas import Formula
from tvm_rnn.compiler.linking.bare.polynomials import LARGER
from tvm_rnn.runtime import library

CONVOLUTIONS = """(float[B, 2, T] x) => (float[B, 2, U] y) {
    down = Conv<strides = [4], pads = [%d, %d]>(x, W)
    bent = Tanh(down)
    y = ConvTranspose<strides = [4]>(bent, V)
}"""
# It runs on zeros, with room for any of these models' tensors.
PROGRAM = """
#include "net.h"
enum { PAINT = 0x5A5AA5A5 };
static _Alignas(8) char zeros[16384], results[4][16384], state[NET_STATE_SIZE + 16384], workspace[%(room)d];
static const net_inputs inputs = {.x = (void *)zeros};
static const net_outputs outputs = {%(outputs)s};
static int deepest;
#define MEASURED(call) do { \\
  volatile uint32_t *top, *word; \\
  __asm__ volatile("mov %%0, sp" : "=r"(top)); \\
  for (word = stack; word < top; word++) *word = PAINT; \\
  CHECK(call); \\
  for (word = stack; word < top && *word == PAINT;) word++; \\
  if (4 * (top - word) > deepest) deepest = 4 * (top - word); } while (0)
enum { OWN_FRAME = 24 };
static void in_turn(void *pool, int count, void (*task)(void *, int), void *data) { while (count--) task(data, count); }

static void try(const net_dims *dims, size_t workspace_size, size_t state_size, int is_exact) {
  size_t needed = net_workspace_size(dims);
  CHECK(needed && needed <= workspace_size && workspace_size <= sizeof workspace);
  CHECK(needed == workspace_size || !is_exact);
  CHECK(net_state_size(dims) == state_size);
  void *own = state_size ? state : NULL;
  if (own) MEASURED(!net_reset(dims, own));
  for (int i = 0; i < 3; i++) {
    MEASURED(!net_run(dims, &inputs, &outputs, own, workspace, workspace_size));
    MEASURED(!net_run(dims, &inputs, &outputs, NULL, workspace, workspace_size + state_size));
    MEASURED(!net_run_parallel(dims, &inputs, &outputs, own, workspace, workspace_size, in_turn, NULL));
  }
#ifdef NET_STRIDE
  static net_counts counts;
  MEASURED(!net_run_counted(dims, &inputs, &outputs, &counts, state, workspace, workspace_size));
  MEASURED(!net_flush(dims, &inputs, &outputs, &counts, state, workspace, workspace_size));
#endif
}
#define TRY(...) { \\
  enum { WORKSPACE = NET_WORKSPACE_SIZE_AT(__VA_ARGS__), STATE = NET_STATE_SIZE_AT(__VA_ARGS__) }; \\
  static const net_dims dims = {__VA_ARGS__}; \\
  try(&dims, WORKSPACE, STATE, %(is_exact)d); }

int main(void) {
  static const net_dims smallest = {%(smallest)s};
  try(&smallest, NET_WORKSPACE_SIZE, NET_STATE_SIZE, 1);
  %(others)s
#ifdef NET_PARAMETERS
  static char packed[NET_WEIGHTS_SIZE], room[NET_PACK_WORKSPACE_SIZE];
  CHECK(sizeof packed == net_weights_size() && sizeof room == net_pack_workspace_size());
  MEASURED(!net_pack((void *)zeros, NET_PARAMETERS, packed, sizeof packed, room, sizeof room));
#endif
  print_number(deepest - (NET_THREADS > 1 ? OWN_FRAME : 0), ' ');
  return 0;
}"""
GRU, WIDE = Layer("GRU", 5, 12), Layer("LSTM", 70, 72)


@pytest.mark.parametrize(
    ("core", "model", "options", "smallest", "others"),
    [
        pytest.param("cortex-m55", GRU, {}, [1, 1], [(2, 1), (1, 3), (19, 9)], marks=pytest.mark.quick),
        ("cortex-m4", GRU, {"shapes": {"x": (1, 1, 5)}, "swappable": True, "precision": "int8"}, [], []),
        ("cortex-m7", WIDE, {"threads": 2}, [1, 1], [(9, 4)]),
        ("cortex-m7", (0, 0), {}, [1, 4], [(1, 9), (3, 64), (2, 301)]),
        ("cortex-m4", (2, 2), {"stream": {"x": 2}}, [4, 1], [(8, 1), (64, 3)]),
        ("cortex-m55", (2, 2), {"stream": {"x": 2}, "any_chunk": True}, [4, 1], [(1, 1), (5, 1), (63, 3)]),
    ],
)
def test_the_constants_are_true(core, model, options, smallest, others, tmp_path):
    if not isinstance(model, Layer):
        model = onnx_models.read(tmp_path, CONVOLUTIONS % model, W=(6, 2, 8), V=(6, 2, 8))
    path = tvm_rnn.build(getattr(model, "model", model), tmp_path / "net.a", core, **options)
    manifest = library.read(path).manifest
    memory = manifest["memory"]
    assert list(memory["dims"].values()) == smallest
    for name in "workspace", "state", "stack":
        assert f"#define NET_{name.upper()}_SIZE {memory[name]}\n" in path.with_suffix(".h").read_text()
    source = PROGRAM % {
        "outputs": ", ".join(f"(void *)results[{number}]" for number in range(len(manifest["outputs"]))),
        "smallest": ", ".join(map(str, smallest or [0])),
        "others": " ".join(f"TRY{dims}" for dims in others),
        "room": 300_000 if core == "cortex-m55" else 3_000_000,
        "is_exact": isinstance(model, Layer),
    }
    depth = int(firmware.boot(core, firmware.link(core, tmp_path, source, path)))
    assert 0.75 * memory["stack"] - 64 <= depth <= memory["stack"]


def _integers(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


@pytest.mark.parametrize(
    ("text", "weights", "smallest", "others"),
    [
        (  # whole frames of 160 samples
            "(float[T] x) => (float[A, B] y) { a = Reshape(x, shape) b = Softmax(a) y = Softmax<axis = 0>(b) }",
            _integers(shape=[-1, 160]),
            [160],
            [(480,)],
        ),
        (  # padded to whole frames, which TVM writes as a remainder by -24
            """(float[T] x) => (float[A, B] y) {
                size = Shape(x) over = Mod(size, n) short = Sub(n, over) more = Mod(short, n)
                pads = Concat<axis = 0>(zero, more) padded = Pad(x, pads)
                a = Reshape(padded, shape) b = Softmax(a) y = Softmax<axis = 0>(b)
            }""",
            _integers(n=[24], zero=[0], shape=[-1, 24]),
            [1],
            [(24,), (25,), (500,)],
        ),
    ],
    ids=["frames", "padded"],
)
@pytest.mark.slow
def test_odd_sizes_have_their_constants(text, weights, smallest, others, tmp_path):
    path = tvm_rnn.build(onnx_models.read(tmp_path, text, **weights), tmp_path / "net.a", "cortex-m4")
    assert list(library.read(path).manifest["memory"]["dims"].values()) == smallest
    source = PROGRAM % {
        "outputs": "(void *)results[0]",
        "smallest": smallest[0],
        "others": " ".join(f"TRY({length})" for (length,) in others),
        "room": 100_000,
        "is_exact": True,
    }
    firmware.boot("cortex-m4", firmware.link("cortex-m4", tmp_path, source, path))


@pytest.mark.slow
def test_a_model_with_no_small_call_has_only_the_macros(tmp_path, capsys):
    text = """(float[T] x, float[U] z) => (float[A, B] y, float[C, D] w) {
        a = Reshape(x, first) b = Softmax(a) y = Softmax<axis = 0>(b)
        c = Reshape(z, second) w = Softmax(c)
    }"""
    model = onnx_models.write(tmp_path / "m.onnx", text, **_integers(first=[-1, 23], second=[-1, 29]))
    assert main(["build", str(model), "-o", str(tmp_path / "net.a"), "--target", "cortex-m4"]) == 0
    assert "more that depends on T, U: fix them with --shapes" in capsys.readouterr().out
    source = """#include "net.h"
    #ifdef NET_WORKSPACE_SIZE
    #error
    #endif
    int main(void) {
      CHECK(NET_WORKSPACE_SIZE_AT(230, 58) == net_workspace_size(&(net_dims){230, 58}) && NET_STACK_SIZE > 0);
      return 0;
    }"""
    firmware.boot("cortex-m4", firmware.link("cortex-m4", tmp_path, source, tmp_path / "net.a"))


@pytest.mark.slow
@pytest.mark.parametrize("core", ["cortex-m7", "armv7"])
def test_fixed_sizes_beyond_32_bits_are_refused(core, tmp_path):
    text = "(float[30000, 30000] x) => (float[30000, 30000] y) { y = Tanh(x) }"
    with pytest.raises(tvm_rnn.Error, match=r"on a 32-bit processor: expected at most .* found 3,600,000,000"):
        tvm_rnn.build(onnx_models.read(tmp_path, text), tmp_path / "net.a", core)


@pytest.mark.parametrize("divisor", [24, -24])
@pytest.mark.parametrize("name", ["floor_div", "floor_mod", "trunc_div", "trunc_mod"])
def test_divisions_are_those_of_c(name, divisor):
    function = sizing.Function(f"""entry:
      %a = call i64 @dimension(i32 0)
      %b = add i64 %a, -30
      %c = call i64 @{name}(i64 %b, i64 {divisor})
      ret i64 %c""")
    formula = str(function(["a"])).replace("LL", "").replace("/", "//")
    for a in range(80):
        quotient = (a - 30) // divisor if "floor" in name else int((a - 30) / divisor)
        expected = quotient if "div" in name else a - 30 - quotient * divisor
        assert function.at({"a": a}) == eval(formula, {"a": a, LARGER: max}) == expected


def test_a_loop_that_is_left_has_no_size():
    assert sizing.Function("entry:\n br label %again\nagain:\n br label %again\n")([]) is None


def test_a_formula_is_never_less_than_its_arithmetic():
    rng = np.random.default_rng(0)
    points = list(itertools.product([0, 1, 2, 7, 64, 301], repeat=2))
    a, b = np.array(points, object).T

    def drawn(depth):
        if not depth:
            constant = int(rng.integers(-9, 70))
            return [(Formula.of("a"), a), (Formula.of("b"), b), (Formula.of(constant), 0 * a + constant)][
                rng.integers(3)
            ]
        (p, x), (q, y), n = drawn(depth - 1), drawn(int(rng.integers(depth))), int(rng.integers(1, 9))
        options = [(p + q, x + y), (p.larger(q), np.maximum(x, y)), (p.smaller(q), np.minimum(x, y))]
        options += [(p // Formula.of(n), x // n)]
        options += [(p - q, x - y), (p * q, x * y)] if p.is_exact and q.is_exact else []
        return options[rng.integers(len(options))]

    for formula, expected in (drawn(4) for _ in range(300)):
        text = compile(str(formula).replace("LL", "").replace("/", "//"), "formula", "eval")
        found = np.array([eval(text, {"a": x, "b": y, LARGER: max}) for x, y in points], object)
        assert (found == expected if formula.is_exact else found >= expected).all(), formula


def functions(**bodies):
    text = (f"{name}:\n{body.replace(';', chr(10))}\n.size {name}, 0\n" for name, body in bodies.items())
    return listing.pieces("".join(text), "0")


def test_the_stack_counts_every_kind_of_frame_and_call():
    pieces = functions(
        top="push {r4, r7, lr}; add r7, sp, #4; sub.w sp, sp, #1000; bl small; bleq aligned; movw r0, :lower16:task",
        small="str lr, [sp, #-8]!; stm.w sp, {r0, r1}",
        aligned="vpush {d8, d9}; mov r4, sp; bfc r4, #0, #6; mov sp, r4; sub.w r4, r7, #8; mov sp, r4",
        task="sub sp, #24; add sp, #24; b.w small",
    )
    assert stack.deepest(pieces, ["top", "small"]) == 12 + 1000 + (16 + 60) + (24 + 8)


@pytest.mark.parametrize("body", ["sub.w sp, sp, r0", "sub.w r1, sp, r0; mov sp, r1", "bl top"])
def test_a_stack_with_no_bound_is_refused(body):
    with pytest.raises(ValueError, match=r"no bound|cycle"):
        stack.deepest(functions(top=body), ["top"])
