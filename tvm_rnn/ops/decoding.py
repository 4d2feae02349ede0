from tvm_rnn.ops.base import Operator


class Viterbi(Operator):
    pass
