"""Methods that change the images, or their feature statistics."""
