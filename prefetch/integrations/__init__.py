"""`PrefetchLoader` inside Lightning, Accelerate and transformers. Import the one that you use."""
