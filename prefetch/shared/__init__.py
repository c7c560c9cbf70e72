"""Shared buffers: workers collate into reused memory, and only a description crosses the queue."""
