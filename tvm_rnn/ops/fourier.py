from tvm_rnn.ops.base import Operator


class Fourier(Operator):
    pass
