"""Likelihoods with one term for each study, from whatever the study reported."""
