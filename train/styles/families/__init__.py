"""MODE-X's families of styles: changes to an image's looks that keep its content."""
