"""The `Likelihood` interface and the models that implement it."""
