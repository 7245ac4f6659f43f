"""Starts the `evo` command."""

import contextlib
import sys


def main() -> None:
    """Loading every command takes about as long as a small program runs, so one skips that."""
    if sys.argv[1:2] == ["accelerate"]:
        from evo.integrations.launcher import launch_if_usual

        with contextlib.suppress(OSError):  # which the command meets again, and reports
            launch_if_usual(sys.argv[2:])
    from evo import cli

    cli.main()


if __name__ == "__main__":
    main()
