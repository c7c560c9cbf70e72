"""The command line: `prefetch run`, `bench`, `tune`, `check` and `cache`."""

import contextlib
import json
import sys
from collections.abc import Sequence

from prefetch.cli import arguments, bench, cache, check, display, run, tune
from prefetch.cli.errors import BadInput

__all__ = ["main"]

# Each has `run`, which returns a JSON document, `show` to print that, and `exit_status`.
COMMANDS = {"bench": bench, "tune": tune, "check": check, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        options = arguments.parse(argv)
        if options.command == "run":
            return run.launch(options)
        command = COMMANDS[options.command]
        with contextlib.redirect_stdout(sys.stderr):  # the user's loader may print
            document = command.run(options)
    except BadInput as error:
        print(f"prefetch: {error.line}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("prefetch: interrupted", file=sys.stderr)
        return 130
    with display.until_the_pipe_closes():
        if options.json:
            print(json.dumps(document, indent=2))
        else:
            command.show(document)
    status: int = command.exit_status(document)
    return status
