"""Speeds up image pipelines. `api.py` has the public functions."""
