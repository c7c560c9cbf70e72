"""The loader that the user has wrapped: what it is, and how it is started and stopped."""
