"""From an image file's bytes to its pixels, through the decoder or the cache."""
