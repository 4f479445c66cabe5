"""What the curves say about the units, and whether it matters."""
