"""What the results of simulation have in common."""

from collections import Counter

from unitlik.checks.replicates import failure_note
from unitlik.display.text import Summary


class Simulated:
    """What results from replicates have in common. Its `summary()` is also how it prints."""

    n_sims: int
    """The number of replicates that were run."""
    _failures: Counter[str]

    @property
    def n_failed(self) -> int:
        """The number of replicates that failed, and are left out."""
        return self._failures.total()

    @property
    def failures(self) -> dict[str, int]:
        """Why replicates failed, and how many for each reason."""
        return dict(self._failures)

    def _failure_notes(self, pvalue: float | None = None) -> list[str]:
        if not self._failures:
            return []
        notes = [failure_note(self._failures, self.n_sims)]
        if pvalue is not None:
            reached = pvalue * (1 + self.n_sims - self.n_failed)
            least, most = reached / (1 + self.n_sims), (reached + self.n_failed) / (1 + self.n_sims)
            notes.append(f"Whatever those would have given, the p-value is between {least:.3g} and {most:.3g}.")
        return notes

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
