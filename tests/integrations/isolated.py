"""Starts Ray, then runs each program that arrives as a line of JSON, and answers in a line.

Ray contacts outside addresses as it starts, so this runs only where there is nothing but loopback.
"""

import fcntl
import io
import json
import os
import socket
import struct
import sys
import traceback
from functools import partial

import psutil

_SET_FLAGS, _UP = 0x8914, 1


def main():
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    if [name for name, each in psutil.net_if_stats().items() if each.isup] != ["lo"]:
        sys.exit("This is not a network namespace with loopback alone.")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    import ray

    # Ray takes the sizes on trust: they let two actors and a reader share a small machine,
    # and declare GPUs that it does not have.
    settings = {"num_cpus": 4, "num_gpus": 2, "object_store_memory": 2**28, "log_to_driver": False}
    started = ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, **settings)
    try:
        for line in sys.stdin:
            folder, code = json.loads(line)
            os.chdir(folder)
            printed, error = io.StringIO(), None
            try:
                # Not by redirecting standard output, to which Ray prints news of dead workers.
                names = {"print": partial(print, file=printed), "ADDRESS": started["gcs_address"]}
                exec(code, {"__name__": "program", **names})
            except Exception:
                error = traceback.format_exc()
            print(json.dumps([printed.getvalue(), error]), file=answers)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
