"""Moving tensors between the host and a device, in few copies and in a safe order."""
