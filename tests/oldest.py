"""Prints pip constraints that pin each requirement of pyproject.toml to its floor."""

import tomllib
from pathlib import Path

# Newer releases refuse NumPy 1 on import, and their metadata does not tell pip.
CAPS = ["pyarrow<23"]


def floors():
    """The oldest version of each library that has one, in the dependencies and the extras."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return dict(each.split(">=") for group in groups for each in group if ">=" in each)


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in floors().items()), *CAPS, sep="\n")
