"""A node run by another program: `python -m mq.node <launcher's pid> <settings as JSON>`.

It prints its address once it is ready, and dies with the thread that launched it.
"""

import ctypes
import os
import signal
import sys

import msgspec

from mq.node import load_config, serve
from mq.protocol.errors import Error

_PR_SET_PDEATHSIG = 1


def main(launcher_pid: str, settings: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(launcher_pid):
        sys.exit(f"Process {launcher_pid} is not this node's parent. A command prefix must exec.")
    try:
        config = load_config(None, msgspec.json.decode(settings))
        serve(config, lambda advertised: print(advertised.address, flush=True))
    except Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
