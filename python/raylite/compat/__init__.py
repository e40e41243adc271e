"""Makes `import ray` mean raylite, for programs that are to run unchanged.

`_importer` builds the modules named `ray...`. `_ray/` mirrors Ray's tree, with the names that Ray
has and raylite does not. `_path/` is the folder through which subprocesses find all this.
"""

from raylite.compat._importer import install, is_installed

__all__ = ["install", "is_installed"]
