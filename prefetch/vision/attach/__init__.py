"""Gets our code into a loader: one wrapper round the fetch, and one round the collation."""
