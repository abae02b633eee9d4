"""Methods that shape the features by a further task: a puzzle, or a contrast between images."""
