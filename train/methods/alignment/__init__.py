"""Methods that make the domains' features alike."""
