"""Image formats: checking a file, and decoding the part of it that a plan needs."""
