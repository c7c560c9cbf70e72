"""The folder that `prefetch run` puts on `PYTHONPATH`, so it must hold nothing else."""
