"""From labelled domains and settings to a finished run."""
