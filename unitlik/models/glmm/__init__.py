"""Generalised linear mixed models: a regression of counts, with normal random effects for one grouping."""
