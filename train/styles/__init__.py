"""Style mechanisms, and MODE's search over the styles that they mix."""
