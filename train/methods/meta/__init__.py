"""Methods that learn from episodes, or learn to adapt to a domain."""
