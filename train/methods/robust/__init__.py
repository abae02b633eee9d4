"""Methods that train against the worst case, or for invariance."""
