"""Runs many cases in one launch of one or several real processes, since a launch costs seconds.

A case is a function `case_*(folder)` of a module that pytest does not import. Every rank runs it,
with the same new folder. It should assert only after its last collective, or the others hang.
"""

import ast
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 240


def cases_in(module):
    tree = ast.parse(ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text())
    names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return [name.removeprefix("case_") for name in names if name.startswith("case_")]


class Launch:
    """Starts at once, and runs the cases with each number of ranks in `worlds`, one after another.

    One interpreter imports `libraries`, and then forks ranks that have torchrun's environment. With
    `torchrun`, that program itself starts the ranks of the one world, which takes seconds more.
    """

    def __init__(self, modules, folder, worlds, device="cpu", libraries=(), torchrun=False):
        self.folder = folder
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CASES_DEVICE": device,
        }
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        launcher = _torchrun(*worlds) if torchrun else []
        work = json.dumps([str(folder), modules, None if torchrun else worlds, libraries])
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *launcher, "-m", __name__, work],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
            )

    def finish(self, seconds=PATIENCE_SECONDS):
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # it passes that on to the ranks
            self._process.wait()
        return self._process.returncode

    def check(self, module, case, world):
        self.finish()
        for rank in range(world):
            path = self.folder / f"{world}.{module}.{case}.{rank}.json"
            assert path.exists(), f"rank {rank} did not get through:\n{self.log()}"
            outcome = json.loads(path.read_text())
            if outcome["skipped"]:
                pytest.skip(outcome["skipped"])
            assert outcome["error"] is None, f"on rank {rank}:\n{outcome['error']}"

    def log(self):
        return (self.folder / "log").read_text()[-4000:]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _torchrun(world):
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={world}"),
        *("--master-addr=127.0.0.1", f"--master-port={_free_port()}"),
    ]


def _fork_ranks(worlds):
    """Returns in each rank. The parent exits once all have, or as soon as one fails."""
    for world in worlds:
        port, running = _free_port(), set()
        for rank in range(world):
            if not (pid := os.fork()):
                os.environ.update(_torchruns_environment(rank, world, port) if world > 1 else {})
                return
            running.add(pid)
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("The ranks ran out of time."))
        try:
            while running:
                pid, status = os.wait()
                running.remove(pid)
                if status:
                    sys.exit(f"A rank ended with status {os.waitstatus_to_exitcode(status)}.")
        finally:
            signal.signal(signal.SIGTERM, previous)
            for pid in running:
                os.kill(pid, signal.SIGTERM)
    os._exit(0)  # unloading the libraries takes a second


def _torchruns_environment(rank, world, port):
    values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    values |= {"GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()} | {"TORCHELASTIC_RUN_ID": "cases"}


def _import(modules):
    gc.disable()
    imported = [importlib.import_module(module) for module in modules]
    gc.freeze()  # the frameworks collect often, and each pass over their code takes 0.5 s
    gc.enable()
    return imported


def _run(folder, modules):
    import torch.distributed as dist

    if sys.version_info < (3, 12) and "RANK" in os.environ:
        # A child forked while gloo's thread cleans up after a collective can hang inside fork().
        os.register_at_fork(before=lambda: time.sleep(0.01))
    for module, cases in zip(modules, _import(modules), strict=True):
        for case in cases_in(module):
            own = folder / f"{os.environ.get('WORLD_SIZE', 1)}.{module}.{case}"
            own.mkdir(exist_ok=True)
            start, error, skipped = time.monotonic(), None, None
            try:
                getattr(cases, f"case_{case}")(own)
            except pytest.skip.Exception as reason:
                skipped = str(reason)
            except BaseException as failure:  # pytest's own failures are no Exceptions
                *_, (frame, _) = traceback.walk_tb(failure.__traceback__)
                error = f"{traceback.format_exc()}with {frame.f_locals}"
            outcome = {"error": error, "skipped": skipped, "seconds": time.monotonic() - start}
            Path(f"{own}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(outcome))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    folder, modules, worlds, libraries = json.loads(sys.argv[1])
    if worlds and worlds != [1]:
        _import(["prefetch", *libraries])
        _fork_ranks(worlds)
    _run(Path(folder), modules)
