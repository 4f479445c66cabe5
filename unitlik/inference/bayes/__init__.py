"""Priors, and the integrals over the other parameters that they call for."""
