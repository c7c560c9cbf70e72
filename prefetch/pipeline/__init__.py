"""The stages between the user's loader and the user's loop."""
