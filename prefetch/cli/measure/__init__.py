"""What `bench` and `tune` share: the work, and its time and memory."""
