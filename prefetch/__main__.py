"""`python -m prefetch`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the current folder first, where a project's `signal.py` would hide the standard one.
    if sys.argv[1:2] == ["run"] and sys.path[0] == os.getcwd():
        del sys.path[0]

    from prefetch.cli import main

    sys.exit(main())
