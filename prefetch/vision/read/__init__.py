"""From a path to its image. Every library's reader is a route into `reader.read`."""
