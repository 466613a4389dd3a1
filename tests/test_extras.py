"""A missing framework is answered with a command that can be pasted."""

import re
import tomllib

import pytest

from polycore.extras import requires
from tests.processes import ROOT


def test_the_hint_has_a_command_for_each_extra():
    with pytest.raises(ModuleNotFoundError, match="no_such_module") as caught, requires("a", "b"):
        __import__("no_such_module")
    commands = re.findall("`(.*?)`", str(caught.value))
    assert commands == [f'pip install "polycore-features[{extra}]"' for extra in "ab"]


def test_every_extra_that_is_named_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("[ap]*/**/*.py"))
    named = set(re.findall('"(.*?)"', "".join(re.findall(r"with requires\((.*?)\)", sources))))
    assert {"torch", "cu12"} <= named <= set(project["optional-dependencies"])
