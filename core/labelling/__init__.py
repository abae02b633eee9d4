"""Labels for a sample of a site: drawing it, the page to label it on, and reading the result."""
