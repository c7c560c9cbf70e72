"""`prefetch cache`: show what an image cache holds, or empty it."""

import argparse
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from prefetch.cli import display
from prefetch.cli.display import Announce, Block, Document
from prefetch.cli.errors import BadInput
from prefetch.sizes import format_size
from prefetch.vision.cache.cache import FOLDER_PREFIX, packed_share, store_in, temporary_store_in
from prefetch.vision.cache.lifetime import survey
from prefetch.vision.cache.machine import make_private_folder, temporary_folder
from prefetch.vision.cache.store import Store

VERSION = 1


def run(options: argparse.Namespace, announce: Announce) -> Document:
    folder = Path(options.folder or temporary_folder()).expanduser().absolute()
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Name the one that `optimize` got as `cache`.")
    kept, temporary = store_in(str(folder)), temporary_store_in(str(folder))
    is_temporary = options.folder is None or (
        Path(temporary.root).is_dir() and not Path(kept.root).is_dir()
    )
    store = temporary if is_temporary else kept
    others = [
        str(path)
        for path in folder.glob(f"{FOLDER_PREFIX}*")
        if not f"{path}-".startswith(f"{kept.root}-")
    ]
    try:
        if is_temporary and Path(store.root).exists():
            make_private_folder(store.root)  # raises if another user has taken the name
        cleared = _clear(store) if options.clear else None
        contents = _contents(store)
    except OSError as error:
        action = "clear" if options.clear else "read"
        raise BadInput(f"Cannot {action} the cache in {folder}: {error.strerror}.") from error
    return {
        "format": "prefetch-cache",
        "version": VERSION,
        "folder": str(folder),
        "temporary": is_temporary,
        **contents,
        "cleared_bytes": cleared,
        "other_versions": sorted(others),
    }


def _clear(store: Store) -> int:
    if not Path(store.root).is_dir():
        return 0
    with store.ledger() as ledger:
        return store.clear(ledger)


def _contents(store: Store) -> Document:
    ledger = store.peek()
    entries = size = unused = last_used = 0
    for entry in store.entries():
        entries += 1
        size += entry.size
        unused += entry.size * (entry.last_used < ledger.run_start)
        last_used = max(last_used, entry.last_used)
    when = datetime.fromtimestamp(last_used / 1e9).astimezone()
    return {
        "entries": entries,
        "packed_share": packed_share(store),
        "bytes": size,
        "unused_bytes": unused,
        "budget_bytes": ledger.budget or None,
        "was_full": ledger.refused > 0,
        "last_used": when.isoformat(" ", "seconds") if entries else None,
        "running_loaders": len(survey(store)[0]),
    }


def render(document: Document) -> Iterator[Block]:
    kind = "prefetch's temporary cache" if document["temporary"] else "prefetch cache"
    yield display.unwrapped(f"{kind} in {document['folder']}", "bold")
    if document["cleared_bytes"] is not None:
        yield f"Cleared {format_size(document['cleared_bytes'])}."
    if not document["entries"]:
        yield "It holds no cached images."
    else:
        budget = format_size(document["budget_bytes"]) if document["budget_bytes"] else "unknown"
        rows = {
            "entries": f"{document['entries']:,}",
            "packed": f"{document['packed_share']:.0%} of them",
            "size": format_size(document["bytes"]),
            "not used by the last run": format_size(document["unused_bytes"]),
            "budget of the last run": budget + ", which was too small" * document["was_full"],
            "last used": document["last_used"],
            "loaders using it now": str(document["running_loaders"]),
        }
        yield display.table(["", ""], rows.items())
    for other in document["other_versions"]:
        yield f"{other} is another version's cache, and is left alone."
