"""The real `evo serve` in a child process, on a free loopback port."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import psutil


@contextlib.contextmanager
def running_server(config, kill=False):
    """Serve a config file, and give the process and its port. Its log is beside the file.

    With `kill`, it ends by SIGKILL.
    """
    log = config.with_suffix(".log")
    command = [sys.executable, "-m", "evo", "serve", "--config", config, "--port", "0"]
    environment = os.environ | {"EVO_API_TOKEN": "", "EVO_STATE_DIR": str(config.parent)}
    with log.open("w") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        address = None
        while address is None:
            if child.poll() is not None:
                sys.exit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.1)
            address = re.search(r"http://127\.0\.0\.1:(\d+)", log.read_text())
        yield psutil.Process(child.pid), int(address[1])
    finally:
        (child.kill if kill else child.terminate)()
        child.wait()
    if child.returncode != (-signal.SIGKILL if kill else 0):
        sys.exit(f"The server ended with status {child.returncode}:\n{log.read_text()}")
