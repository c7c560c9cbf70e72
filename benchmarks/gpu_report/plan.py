"""The stages in order of value, and the parts that they form."""

from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PART_SECONDS = 480  # leaves a minute to start and to draw within 9 minutes

# What a scenario adds to its arguments on each kind of machine. A later flag replaces an earlier.
TINY = "--size 32 --batch-size 2 --workers 0 --rounds 1 --seconds 0.005"
MACHINES = {
    "gpu": "--device cuda --dtype bfloat16",
    "dry CUDA": f"--device cuda --dtype bfloat16 {TINY} --workers 1",
    "cpu": f"--device cpu {TINY}",
}


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: int  # expected on an H100 with 16 cores; its weight in sharing out the part's time
    needs_photos: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Check(Stage):
    """`prefetch check`."""

    def arguments(self, machine):
        return ["check", "--device", "cpu" if machine == "cpu" else "cuda"]


@dataclass(frozen=True)
class Scenario(Stage):
    """`prefetch bench --rivals`."""

    model: str
    flags: str
    near_ceiling: bool = False

    def arguments(self, machine):
        model = self.model if machine == "gpu" or self.model == "none" else "squeezenet1_1"
        return f"bench --rivals --model {model} {self.flags} {MACHINES[machine]}".split()


@dataclass(frozen=True)
class Suite(Stage):
    """The tests marked `gpu` below `paths`, but for those that another suite names more closely."""

    paths: str

    @property
    def is_benchmark(self):
        return self.paths.startswith("benchmarks")

    def files(self):
        return [file.as_posix() for file in all_test_files() if suite_of(file) is self]


# A scenario takes about 20 s to start, then 10 loops x (1 + rounds) x (--seconds + 1 to 2.5 s to
# start workers and warm up). Keep each part within three quarters of PART_SECONDS.
PARTS = {
    1: [  # a wrong batch is the worst fault
        Check("check", 80),  # on a fresh machine, it compiles the image kernels
        Suite("kernel", 120, "tests/normalize"),
        Suite("ordering", 110, "tests/engine tests/transfer"),
        Suite("page-locking", 50, "tests/transport tests/test_jpeg_folder.py"),
    ],
    2: [  # speed beside timm
        Suite("host-cost", 40, "benchmarks/test_host_cost.py"),
        Scenario("small", 105, "resnet18", "--source decoded --size 32 --seconds 0.7 --rounds 4"),
        Scenario("resnet50", 140, "resnet50", "--source decoded --seconds 1", near_ceiling=True),
        Scenario("decoded", 75, "none", "--source decoded --seconds 0.5 --rounds 2"),
    ],
    3: [  # JPEG files
        Suite("vision", 70, "tests/vision"),
        Suite("optimize", 165, "benchmarks/test_pipelines.py", needs_photos=True),
        Suite("threads", 100, "benchmarks/test_threads.py", needs_photos=True),  # no workers
    ],
    4: [
        Scenario("training", 140, "resnet50", "--seconds 1", needs_photos=True),
        Scenario("jpeg", 110, "resnet18", "--batch-size 64 --seconds 0.7", needs_photos=True),
        Suite("kernel-speed", 40, "benchmarks/test_normalize.py benchmarks/test_transfer.py"),
    ],
    5: [
        Suite("tests", 200, "tests"),
        Suite("frameworks", 130, "tests/integrations"),
    ],
    6: [
        Suite("benchmarks", 220, "benchmarks", needs_photos=True),
        Scenario("detection", 95, "resnet18", "--source detection --seconds 0.5 --rounds 2"),
    ],
}
STAGES = {stage.name: stage for part in PARTS.values() for stage in part}


def all_test_files():
    """Those that pytest would collect."""
    patterns = ("test_*.py", "*_test.py")
    found = {f for top in ("tests", "benchmarks") for p in patterns for f in (ROOT / top).rglob(p)}
    return sorted(file.relative_to(ROOT) for file in found)


def suite_of(file):
    """The suite with the longest path to `file`. "tests" and "benchmarks" take what is left."""
    suites = [stage for stage in STAGES.values() if isinstance(stage, Suite)]
    owners = {Path(path): suite for suite in suites for path in suite.paths.split()}
    return next(owners[path] for path in (file, *file.parents) if path in owners)
