"""The only code that knows statsmodels, patsy and formulaic."""
