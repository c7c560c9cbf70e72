"""Loaders of other libraries that have a DataLoader inside."""
