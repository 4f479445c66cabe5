"""The likelihood of what was reported about a continuous sample, when the sample itself was not."""
