"""Pooling the fits to multiply imputed data."""
