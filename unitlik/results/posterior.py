"""The methods of a `Contributions` that concern priors and adjusted likelihoods."""

from unitlik.arrays import Array
from unitlik.results.analysis import Analysis


class PosteriorMethods:
    _analysis: Analysis

    def _method_facts(self, alpha: float) -> list[tuple[str, str]]:
        """Return the lines that the method adds to the summary's head."""
        return []

    def _method_notes(self) -> list[str]:
        """Return the sentences that the method adds to the summary's notes."""
        return []

    def _plot_warning(self) -> str | None:
        """Return one short line for the plot, if the curve as drawn misleads."""
        return None

    def _overlays(self, t: Array) -> dict[str, Array]:
        """Return the log "prior" and "posterior" at positions, each 0 at its own highest, if there is a prior."""
        return {}
