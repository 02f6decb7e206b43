"""Loss functions, and the weighting that they share."""
