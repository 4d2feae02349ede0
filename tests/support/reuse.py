"""Keeps the results of the compiler's slowest steps in pytest's cache, so that an identical step runs only once.

Each key holds all of the step's inputs, and the source that carries it out. `pytest --cache-clear` forgets them all.
"""

import hashlib
import os
import pickle
from importlib.metadata import version
from pathlib import Path

import tvm

import tvm_rnn
from tvm_rnn.compiler.linking import link
from tvm_rnn.schedules.backends.arm import ordering
from tvm_rnn.target import toolchain


def _digest(*parts):
    return hashlib.sha256(pickle.dumps(parts)).hexdigest()


def _source(*patterns):
    root = Path(tvm_rnn.__file__).parent
    texts = [path.read_bytes() for pattern in patterns for path in sorted(root.glob(pattern))]
    assert len(texts) >= len(patterns)
    return _digest(texts, version("apache-tvm"), version("ziglang"))


def install(folder):
    def remembered(key, compute):
        if (path := folder / _digest(*key)).exists():
            return pickle.loads(path.read_bytes())
        result, draft = compute(), path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(result))
        draft.replace(path)  # other workers may be reading
        return result

    order, assemble, link_freestanding = ordering.ordered, link.assembly, toolchain.link_freestanding
    orderer = _source("schedules/backends/**/*.py", "schedules/lowering.py")
    assembler = _source("compiler/linking/assembly.py", "schedules/backends/**/*.py", "target/*.py")

    def ordered(function, pipeline, roles):
        key = orderer, tvm.ir.save_json(function), repr(pipeline._replace(spelled=None)), repr(roles)
        return tvm.ir.load_json(remembered(key, lambda: tvm.ir.save_json(order(function, pipeline, roles))))

    def assembly(functions, target, prefix):
        code = tvm.ir.save_json(tvm.runtime.convert(list(functions.by_name.items())))
        key = assembler, code, repr((target.manifest(), target.machine.in_order, prefix))
        return remembered(key, lambda: list(assemble(functions, target, prefix)))

    def linked(source, *arguments, **options):
        key = assembler, [(path.name, path.read_bytes()) for path in sorted(source.parent.iterdir())]
        data = remembered(
            (*key, repr((arguments, options))), lambda: link_freestanding(source, *arguments, **options).read_bytes()
        )
        source.with_suffix(".so").write_bytes(data)
        return source.with_suffix(".so")

    ordering.ordered, link.assembly, toolchain.link_freestanding = ordered, assembly, linked
