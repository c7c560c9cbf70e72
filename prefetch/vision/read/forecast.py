"""The files that a batch is likely to ask for, by rules learnt from those it has asked for."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from prefetch.vision.read.guessing import Guesser, Rule

_MAX_FILES_PER_SAMPLE = 8
_MAX_FAILURES = 16  # searches for a rule, and rules, that come to nothing in one epoch


class Forecast:
    """One session's guesses. It makes none for a batch until `locate` is called.

    Attributes:
        thread: The one that is loading a batch. No other may call.
        asked: The paths that the batch has asked for, in order.
        guesses: Paths and their rules, in the order of the samples.
        positions: Where each path first comes among those.
    """

    thread: int | None

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._forget_batch()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._guesser: Guesser | None = None  # the dataset may have made new lists
        self._made: Counter[Rule] = Counter()  # guesses, and those that the dataset asked for
        self._used: Counter[Rule] = Counter()
        self._failures = 0

    def begin_batch(self, dataset: Any, indices: Sequence[Any]) -> None:
        self._dataset, self._indices, self.thread = dataset, indices, threading.get_ident()

    def locate(self, path: str) -> int | None:
        """The position of a path that has been asked for. None if no rule gives it."""
        if not self._has_guessed:
            self._guess()
        if path not in self.positions:
            self._learn(path)
        return self.positions.get(path)

    def end_batch(self) -> None:
        if self.guesses:
            guesses, asked = set(self.guesses), set(self.asked)
            self._made.update(rule for _, rule in guesses)
            self._used.update(rule for path, rule in guesses if path in asked)
            wrong = {rule for rule in self._rules if self._is_wrong(rule)}
            self._failures += len(wrong)
            self._rules = [rule for rule in self._rules if rule not in wrong]
        self._forget_batch()

    def _forget_batch(self) -> None:
        self.thread = None
        self.asked: list[str] = []
        self.guesses: list[tuple[str, Rule]] = []
        self.positions: dict[str, int] = {}
        self._dataset, self._has_guessed = None, False

    def _is_wrong(self, rule: Rule) -> bool:
        """Whether a rule mostly misses. The path that it was learnt from is not counted."""
        return self._made[rule] > 8 and self._used[rule] - 1 < self._made[rule] / 8

    def _guess(self) -> None:
        guesser = self._guesser = self._guesser or Guesser(self._dataset)
        guesses = ((guesser.path(rule, i), rule) for i in self._indices for rule in self._rules)
        self.guesses = [(path, rule) for path, rule in guesses if path is not None]
        for position, (path, _) in reversed(list(enumerate(self.guesses))):
            self.positions[path] = position
        self._has_guessed = True

    def _learn(self, path: str) -> None:
        if self._failures >= _MAX_FAILURES or self._guesser is None:
            return
        if len(self.guesses) >= _MAX_FILES_PER_SAMPLE * len(self._indices):
            return  # Each sample may suggest a new rule, which guesses for the whole batch.
        for rule in self._guesser.rules_for(path, self._indices):
            if rule not in self._rules and not self._is_wrong(rule):
                self._rules.append(rule)
                return self._guess()
        self._failures += 1
