"""A linear head on a frozen backbone: its features, its start from the class names, its fit."""
