"""Finding maxima, over all parameters or on one level of the focus. It works on any `Likelihood`."""
