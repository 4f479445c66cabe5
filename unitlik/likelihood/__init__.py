"""The `Likelihood` interface, its wrappers, and a fit's rows and units."""
