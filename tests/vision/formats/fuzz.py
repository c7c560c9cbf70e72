"""Feeds the decoders mutated input at length: `make fuzz ARGS="--count 1000 jpeg"`.

Each `fuzz_*.py` in this folder has `TRIALS`: by name, functions that take a `random.Random`, try
one input, assert that the result is right, and return a few words on what became of it.
"""

import argparse
import faulthandler
import importlib
from collections import Counter
from pathlib import Path

from prefetch.vision import kernels
from tests.vision.formats.support import run_trials

ROUND = 10_000  # inputs between two lines of progress
HANG_SECONDS = 900  # for a round


def main():
    trials = {}
    for path in sorted(Path(__file__).parent.glob("fuzz_*.py")):
        trials |= importlib.import_module(f"{__package__}.{path.stem}").TRIALS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(trials)}; by default all")
    parser.add_argument("--count", type=int, default=1_000_000, help="inputs for each name")
    parser.add_argument("--first", type=int, default=0, help="the first input's seed")
    options = parser.parse_args()
    if unknown := set(options.names) - set(trials):
        parser.error(f"no such trial: {', '.join(unknown)}. Choose from {', '.join(trials)}")
    assert not (unusable := kernels.wait()), unusable
    faulthandler.enable()
    seeds = range(options.first, options.first + options.count)
    for name in options.names or trials:
        outcomes = Counter()
        for start in range(0, len(seeds), ROUND):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            outcomes += run_trials(trials[name], seeds[start : start + ROUND])
            print(
                f"{name}: {outcomes.total():,} inputs: {dict(outcomes.most_common())}", flush=True
            )


if __name__ == "__main__":
    main()
