"""Worker to parent: batches are collated into shared buffers, and only a description is queued."""
