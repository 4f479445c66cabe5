"""Times to an event: Cox's model, and accelerated failure time models."""
