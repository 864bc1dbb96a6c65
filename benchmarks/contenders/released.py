"""joulewire's first release. It is started with its own Python, which has its own SDK."""

import os
import sys

from benchmarks.contenders.ours import function, mapping, program

__all__ = ["function", "mapping", "program", "serve"]


def serve(port):
    os.execv(sys.executable, [sys.executable, "-m", "joulewire", "serve", f"--port={port}"])
