"""The reading of SRT through the ffmpeg program, since PyAV's wheels lack that protocol."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator, Mapping

from evo.errors import ConfigError

# Any user can read a process's arguments, so the URL goes in by standard input, in a concat script.
_ARGUMENTS = """-v quiet -nostdin -analyzeduration 1 -fpsprobesize 0 -f concat -safe 0
    -auto_convert 0 -protocol_whitelist pipe,srt -i pipe:0 -map 0:v -map 0:a? -c copy -copyinkf
    -max_interleave_delta 100000 -muxdelay 0 -flush_packets 1 -f mpegts pipe:1"""


@contextlib.contextmanager
def relay(url: str, options: Mapping[str, str], name: str) -> Iterator[str]:
    """Have ffmpeg copy a stream to a pipe, and yield the pipe's address."""
    program = shutil.which("ffmpeg")
    if program is None:
        raise ConfigError(
            f"Cannot open {name}: this build of PyAV has no SRT. Install the ffmpeg program, "
            "through which it is then read."
        )
    if not url.isprintable():
        raise ConfigError(f"Cannot open {name}: it holds a line break or a control character.")
    quoted = url.replace("'", r"'\''")
    script = f"file '{quoted}'\n" + "".join(f"option {key} {options[key]}\n" for key in options)
    command = [program, *_ARGUMENTS.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin
        assert process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(script.encode())
            yield f"pipe:{process.stdout.fileno()}"
        finally:
            process.kill()
