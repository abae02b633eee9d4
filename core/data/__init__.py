"""Finding the images of a data set on disk, with their labels, domains, splits and groups."""
