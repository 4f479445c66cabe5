"""The tolerances that several checks share."""

NO_CONFLICT = 1e-6
"""A curve that rises by less than this above its height at the estimate is in no conflict with it."""
SAME_POSITION = 1e-7
"""Values of the focus that differ by less than this share of a standard error, or of the plotted range, are equal."""
INTERPOLATED = 1e-6
"""The error allowed in a curve that is interpolated for drawing, in log-likelihood units."""
NO_INFORMATION = 1e-6
"""A direction or a group with less than this share of its usual information has none."""
PLATEAU_DROP = 1e-5
"""A value at which the curve has dropped by less fits as well as the estimate."""
