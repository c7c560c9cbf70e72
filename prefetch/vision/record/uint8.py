"""To be written."""

ROUTES = ()
