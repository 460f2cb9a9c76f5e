"""Attaches collscope when a process imports torch.distributed, and does nothing before that.

`collscope run` puts this folder first in PYTHONPATH, so every Python of the job runs this file.
It must therefore be quick, and valid in any Python 3.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

HERE = os.path.dirname(os.path.abspath(__file__))


class Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name == "collscope":
            # This copy, whatever the job has installed: it goes with the library that `run` loads.
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(HERE))])
        if name == "torch.distributed":
            try:
                __import__("collscope").attach()
            except Exception as error:
                sys.stderr.write("collscope: PyTorch's ops are not recorded: " + repr(error) + "\n")
        return None


def run_the_next_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, Finder)
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
run_the_next_sitecustomize()
