"""A normalized image on its way: lazy in the dataset, uint8 in transit, floats on the device."""
