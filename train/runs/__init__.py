"""A run's folder: claiming, resuming, saving, loading and migrating it."""
