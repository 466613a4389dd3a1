"""Building the wheel, and installing into new environments."""

import subprocess
import sys

from tests.processes import ROOT


def build_wheel(folder):
    """By way of the source distribution, as from a release."""
    subprocess.run([sys.executable, "-m", "build", "-o", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def new_environment(folder, *requirements, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    own = str(folder / "bin" / "python")
    subprocess.run([own, "-m", "pip", "install", "-q", *requirements], check=True)
    return own
