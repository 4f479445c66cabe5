"""The likelihood of a trial's costs and effects."""
