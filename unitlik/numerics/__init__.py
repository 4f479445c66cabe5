"""Derivatives, Newton steps, quadrature, interpolation and tolerances. Nothing here knows statistics."""
