"""`modekit adapt`: from a run and a site's unlabelled images to a run that suits the site."""
