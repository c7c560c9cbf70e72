"""How a check ends, if it does not pass. One that passes returns what it found."""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Inconclusive(Exception):
    """Nothing went wrong, but on this machine nothing could have."""
