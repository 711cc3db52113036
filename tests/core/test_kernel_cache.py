"""Compiled kernels are kept on disk only for as long as all that is compiled into them stays the same."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import linfold

FILES = {
    "constants": "STEP = 1.0\nUNUSED = 0\n",
    "helper": "from linfold.core.jit import inlined\n@inlined\ndef scaled(x): return 10.0 * x\n",
    "caller": (
        "from linfold.constants import STEP\nfrom linfold.core.jit import kernel\nfrom linfold.helper import scaled\n"
        "@kernel\ndef total(x): return scaled(x) + STEP\n"
    ),
}
PROBE = "from linfold.caller import total; print(total(2.0), len(total.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    (tmp_path / "linfold" / "core").mkdir(parents=True)
    shutil.copy(Path(linfold.__file__).parent / "core" / "jit.py", tmp_path / "linfold" / "core")
    for name, text in (FILES | {"__init__": "", "core/__init__": ""}).items():
        (tmp_path / "linfold" / f"{name}.py").write_text(text)
    return tmp_path / "linfold"


def probe(package, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | settings
    words = [sys.executable, "-B", "-c", PROBE]
    return subprocess.run(words, cwd=package.parent, env=environment, capture_output=True, text=True).stdout.split()


def test_a_change_to_what_a_kernel_calls_or_reads_is_compiled_and_no_other(package):
    def edit(name, old, new):
        (package / f"{name}.py").write_text((package / f"{name}.py").read_text().replace(old, new))

    assert probe(package) == ["21.0", "0"]
    edit("constants", "UNUSED = 0", "UNUSED = 1")
    assert probe(package) == ["21.0", "1"]
    edit("helper", "10.0", "20.0")
    assert probe(package) == ["41.0", "0"]
    edit("constants", "STEP = 1.0", "STEP = 2.0")
    assert probe(package) == ["42.0", "0"]


def test_kernels_run_where_no_cache_can_be_written(package):
    (package / "__pycache__").touch()  # a file in the folder's place stops root too
    assert probe(package, HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == ["21.0", "0"]
