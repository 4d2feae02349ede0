import sys

from tvm_rnn.cli import main

sys.exit(main())
