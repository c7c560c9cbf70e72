"""`python -m prefetch`."""

import sys

from prefetch.cli import main

if __name__ == "__main__":
    sys.exit(main())
