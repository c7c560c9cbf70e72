"""The lazy tensor, its table, and their collation."""
