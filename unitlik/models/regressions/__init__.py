"""Models with a density for each row and linear predictors that feed it."""
