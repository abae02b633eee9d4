"""The training methods: a file each, in a folder for each family, and their registry."""
