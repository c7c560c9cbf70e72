"""Every GPU test and target of the project: `python -m benchmarks.gpu_report`.

Each stage has processes of its own and a share of its part's time, so that a crash or a hang costs
only that stage.
"""
