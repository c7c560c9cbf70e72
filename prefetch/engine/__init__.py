"""The loop between the wrapped loader and the user's, and what lives as long as the loader."""
