"""Where a loop's time goes."""
