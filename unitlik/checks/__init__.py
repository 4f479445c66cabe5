"""What the curves say about the units, whether it matters, and the sentences that report it. Start at `analysis.py`."""
