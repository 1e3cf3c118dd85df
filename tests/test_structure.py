"""The shape of the package and of the scripts."""

from running import ROOT

from surefit.base.source import UNEDITED, Source
from surefit.options import SCRIPTS


def test_our_scripts_are_known_as_unedited():
    assert UNEDITED["now"] == " ".join(Source.of(ROOT / script).hash for script in SCRIPTS)
