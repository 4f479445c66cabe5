"""Running many replicates through joblib, with one answer for one seed however the work is shared out."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from unitlik.errors import SearchError
from unitlik.numerics.arrays import Array
from unitlik.numerics.progress import counting

# Enough chunks to keep workers busy and the bar moving, and few enough that the data are seldom sent.
_CHUNKS = 24
# Statistics this close are tied, since replicates are fitted only to a thousandth of a standard error.
_RELATIVE_TIE, _ABSOLUTE_TIE = 3e-4, 1e-6


class Failure(NamedTuple):
    """A replicate that raised an error."""

    reason: str
    bad_input: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", isinstance(error, ValueError | TypeError))


@dataclass(frozen=True)
class Runner:
    """How replicates are run. With `n_jobs=None`, an enclosing `joblib.parallel_config` decides."""

    n_jobs: int | None = None

    def map(
        self, task: Callable[[Any], Any], items: Sequence[Any], name: str, batch_size: int | None = None
    ) -> Iterator[Any]:
        """Yield `task(item)` in order, or a `Failure` where it raised.

        With a `batch_size`, the task takes up to so many items, and returns a list.
        """
        from joblib import Parallel, delayed

        task, batch_size = (task, batch_size) if batch_size else (partial(_each, task), 1)
        size = batch_size * max(-(-len(items) // (_CHUNKS * batch_size)), 1)
        jobs = (delayed(_run_chunk)(task, chunk, batch_size) for chunk in _cut(items, size))
        chunks = Parallel(self.n_jobs, return_as="generator", batch_size=1)(jobs)
        return counting(chain.from_iterable(chunks), name, len(items))


def _cut(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[first : first + size] for first in range(0, len(items), size))


def _each(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [task(item) for item in items]


def _run_chunk(task: Callable[[Sequence[Any]], list[Any]], items: Sequence[Any], batch_size: int) -> list[Any]:
    outcomes = []
    for batch in _cut(items, batch_size):
        try:
            outcomes += task(batch)
        except Exception as error:  # a user's generator may raise anything
            # One replicate must not take the rest of its batch with it.
            outcomes += [Failure.of(error)] if len(batch) == 1 else _run_chunk(task, batch, len(batch) // 2)
    return outcomes


class Replicates:
    """Random replicates. The k-th has a stream of its own, so it is the same wherever and whenever it runs."""

    def __init__(self, rng: Any, runner: Runner) -> None:
        self.entropy = np.random.default_rng(rng).integers(2**32, size=4).tolist()
        self.runner = runner

    def generator(self, number: int) -> np.random.Generator:
        return _generator(self.entropy, number)

    def run(
        self,
        task: Callable[[Any], Any],
        numbers: range,
        name: str,
        failures: Counter[str],
        together: Callable[[Sequence[Any]], list[Any]] = list,
        batch_size: int = 1,
    ) -> Iterator[Any]:
        """Yield the results of the replicates that succeed, and count the others in `failures` by reason.

        The task takes a replicate's generator. What it returns is then finished `together`, in batches. That may
        return a `Failure` for single replicates. If it raises instead, the batch is halved until they are found.
        """
        failed, seeded = [], partial(_seeded, task, together, self.entropy)
        for outcome in self.runner.map(seeded, numbers, name, batch_size):
            if isinstance(outcome, Failure):
                failed.append(outcome)
            else:
                yield outcome
        failures.update(each.reason for each in failed)
        if failed and len(failed) == len(numbers):
            kind = ValueError if failed[0].bad_input else SearchError
            raise kind(f"All {len(numbers):,} replicates failed. The first: {failed[0].reason}")
        if failed:
            warnings.warn(failure_note(Counter(each.reason for each in failed), len(numbers)), stacklevel=5)


def _generator(entropy: list[int], number: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(number,)))


def _seeded(
    task: Callable[[Any], Any], together: Callable[[Sequence[Any]], list[Any]], entropy: list[int], numbers: range
) -> list[Any]:
    drawn = _run_chunk(partial(_each, task), [_generator(entropy, number) for number in numbers], 1)
    sound = [each for each in drawn if not isinstance(each, Failure)]
    finished = iter(_run_chunk(together, sound, len(numbers)))
    return [each if isinstance(each, Failure) else next(finished) for each in drawn]


def failure_note(failures: Counter[str], total: int, what: str = "replicates", fate: str = "left out") -> str:
    reason, count = failures.most_common(1)[0]
    return f"{failures.total():,} of {total:,} {what} failed and are {fate}, {count:,} of them with {reason}"


def require_count(value: Any, argument: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{argument} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def tie_level(observed: Any) -> Any:
    """Return the least simulated statistic that counts as reaching this one. Discrete data tie, up to rounding."""
    return observed * (1 - _RELATIVE_TIE * np.sign(observed)) - _ABSOLUTE_TIE


def monte_carlo_pvalue(simulated: Array, observed: Any) -> Any:
    """Count the observed data as one of the replicates, so that a p-value is valid and never 0 (Barnard 1963)."""
    return (1 + len(simulated) - np.searchsorted(np.sort(simulated), tie_level(observed))) / (1 + len(simulated))
