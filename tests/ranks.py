"""Runs many cases in one launch of one or several real processes, since a launch costs seconds.

A case is a function `case_*(folder)` of a module that pytest does not import. Every rank runs it,
with the same new folder. It should assert only after its last collective, or the others hang.
"""

import ast
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 240


def cases_in(module):
    tree = ast.parse(ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text())
    names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return [name.removeprefix("case_") for name in names if name.startswith("case_")]


class Launch:
    """Starts at once. With several processes that is under torchrun, on loopback."""

    def __init__(self, modules, folder, processes, device="cpu"):
        self.folder, self.processes = folder, processes
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "CASES_DEVICE": device,
        }
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        launcher = _torchrun(processes) if processes > 1 else []
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, *launcher, "-m", __name__, str(folder), *modules],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
            )

    def finish(self, seconds=PATIENCE_SECONDS):
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # torchrun passes it on
            self._process.wait()
        return self._process.returncode

    def check(self, module, case):
        self.finish()
        for rank in range(self.processes):
            outcome = self.folder / f"{module}.{case}.{rank}.json"
            assert outcome.exists(), f"rank {rank} did not get through:\n{self.log()}"
            error = json.loads(outcome.read_text())["error"]
            assert error is None, f"on rank {rank}:\n{error}"

    def log(self):
        return (self.folder / "log").read_text()[-4000:]


def _torchrun(processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={processes}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
    ]


def _run(folder, modules):
    import torch.distributed as dist

    if sys.version_info < (3, 12) and "RANK" in os.environ:
        # A child forked while gloo's thread cleans up after a collective can hang inside fork().
        os.register_at_fork(before=lambda: time.sleep(0.01))
    for module in modules:
        gc.disable()
        cases = importlib.import_module(module)
        gc.freeze()  # the frameworks collect often, and each pass over their code takes 0.5 s
        gc.enable()
        for case in cases_in(module):
            own = folder / f"{module}.{case}"
            own.mkdir(exist_ok=True)
            start, error = time.monotonic(), None
            try:
                getattr(cases, f"case_{case}")(own)
            except BaseException as failure:  # pytest's own failures are no Exceptions
                *_, (frame, _) = traceback.walk_tb(failure.__traceback__)
                error = f"{traceback.format_exc()}with {frame.f_locals}"
            outcome = {"error": error, "seconds": time.monotonic() - start}
            Path(f"{own}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(outcome))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    _run(Path(sys.argv[1]), sys.argv[2:])
