"""Fresh interpreters, for what is settled once in a process: imports and devices."""

import os
import pathlib
import subprocess
import sys

from tests.support import ON_GPU

ROOT = pathlib.Path(__file__).parents[2]


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(not ON_GPU)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(*children):
    """The standard output of each child. None of them is left running, even on failure."""
    try:
        streams = [child.communicate(timeout=600) for child in children]
    finally:
        for child in children:
            child.kill()
    assert all(child.returncode == 0 for child in children), "\n".join(err for _, err in streams)
    return [out for out, _ in streams]
