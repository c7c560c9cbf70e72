"""The structure of a batch: its containers, its tensors and the names of its fields."""
