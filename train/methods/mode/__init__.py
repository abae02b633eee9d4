"""MODE: its objective, and a file for each kind of style that it explores."""
