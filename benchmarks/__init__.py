"""Speed and memory beside the peers. docs/performance.md gives the method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
