"""The methods of a `Contributions` that ask whether an odd curve matters, and whether it could be chance."""

from unitlik.results.analysis import Analysis


class CheckMethods:
    _analysis: Analysis
