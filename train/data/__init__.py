"""The sources' images: cache, split, sampler and augmentation."""
