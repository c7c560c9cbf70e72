"""The loop between the wrapped loader and the user's. Read it in this order:

- `engine.py`: what lasts as long as the loader.
- `iterator.py`: how an epoch starts.
- `epoch.py`: the loop, which takes each batch through `reader.py` and then `issuer.py`.
"""
