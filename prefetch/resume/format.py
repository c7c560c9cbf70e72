"""The saved form of a loader's state: `{"version": 3, "rank_0": b"..."}`.

Each rank has its own key, and its value is one string of bytes. `torch.distributed.checkpoint`
keeps one copy of each key, and would take a nested value apart by the shape of a new loader's.
The bytes are a SHA-256 digest, followed by the fields of a `Checkpoint` as `plain.dumps` writes
them. Version 2 had other names for some. In version 1, `torch.save` wrote what follows the digest.
"""

import hashlib
import io
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from prefetch.resume import plain
from prefetch.resume.position import Checkpoint
from prefetch.resume.snapshots import Snapshot

VERSION = 3

_RENAMED_SINCE_2 = {"epochs_told": "sampler_epochs", "first_ever": "first_batch"}
_DIGEST_BYTES = hashlib.sha256().digest_size


def encode(checkpoint: Checkpoint, rank: int) -> dict[str, Any]:
    saved = plain.dumps(vars(checkpoint))
    return {"version": VERSION, f"rank_{rank}": hashlib.sha256(saved).digest() + saved}


def decode(state: Any, rank: int) -> Checkpoint:
    keys = (
        [key for key in state if str(key).startswith("rank_")] if isinstance(state, Mapping) else []
    )
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"This loader state has format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade torch-prefetch, or check that the state is a PrefetchLoader's."
        )
    if version not in (1, 2, VERSION) or not keys:
        raise ValueError(
            "This is not a PrefetchLoader's state: pass what its state_dict() returned. "
            "The state of the wrapped loader goes to loader.loader.load_state_dict()."
        )
    if f"rank_{rank}" not in state:
        raise ValueError(
            f"This loader state is for {', '.join(keys)}, not rank_{rank}. Save each rank's own, "
            "or merge the dicts that prefetch.distributed.all_gather_object(state) returns."
        )
    payload = state[f"rank_{rank}"]
    digest, saved = (
        (payload[:_DIGEST_BYTES], payload[_DIGEST_BYTES:])
        if type(payload) is bytes
        else (None, b"")
    )
    if hashlib.sha256(saved).digest() != digest:
        raise ValueError("This loader state is damaged: its checksum is wrong. Load another.")
    try:
        if version == 1:
            return _from_version_1(torch.load(io.BytesIO(saved), weights_only=True))
        fields = {_RENAMED_SINCE_2.get(name, name): v for name, v in plain.loads(saved).items()}
        for name in ("now", "at_iter", "at_first_read", "initial_orders"):
            fields[name] = _rewritten(fields[name])
        return Checkpoint(**fields | {"is_old": True} if version < VERSION else fields)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "The wrapped loader's state holds a class that torch does not load by default. "
            "Allow the one named above with torch.serialization.add_safe_globals."
        ) from error


def _rewritten(snapshot: Snapshot) -> Snapshot:
    """The snapshot in this release's bytes for the same values, as values are compared by those."""
    rewritten = dict(snapshot)
    for key, data in snapshot.items():
        if type(key) is tuple:
            with suppress(Exception):  # of no concern unless the value is needed
                rewritten[key] = plain.dumps(plain.loads(data))
    return rewritten


def _from_version_1(contents: dict[str, Any]) -> Checkpoint:
    position = contents["position"]
    return Checkpoint(
        contents["loader"],
        epoch=position["epoch"],
        seed=position["seed"],
        sampler_epochs=position["epochs_told"],
        warm=position["warm"],
        now=contents["generators"],
        is_old=True,
        source_state=position["source_state"],
        has_begun=position["batches"] > 0,
        batches=position["batches"],
        at_iter=position["shuffle"],
    )
