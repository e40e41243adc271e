"""Code that is defined again or reloaded runs in its new form, and the old form never does."""

import pytest


def test_cells_that_define_the_same_names_again(run_script):
    run_script("""
        CELL = '''
        def helper():
            return {0}

        class Point:
            def version(self):
                return {0}

        @ray.remote
        def task(point):
            return helper(), point.version(), Point().version()

        @ray.remote
        class Actor:
            def version(self):
                return helper()
        '''
        ray.init(num_cpus=1)
        for version in (1, 2, 1, 3):
            exec(CELL.format(version))
            assert ray.get(task.remote(Point())) == (version,) * 3
            assert ray.get(Actor.remote().version.remote()) == version
    """)


LIBRARY = """
import raylite as ray

def version():
    return {0}

@ray.remote
def task():
    return version()

@ray.remote
def nested():
    return ray.get(task.remote())

@ray.remote
class Actor:
    def version(self):
        return version()
"""

USES = {
    "its_task": "library.task.remote()",
    "its_nested_task": "library.nested.remote()",
    "its_actor": "library.Actor.remote().version.remote()",
    "a_new_task": "ray.remote(lambda: library.version()).remote()",
    "an_old_task": "old_task.remote()",
    "an_argument": "call.remote(library.version)",
}


@pytest.mark.parametrize("use", USES)
def test_a_reloaded_module(run_script, use):
    run_script(f"""
        import importlib, pathlib, sys
        from api.support import call

        def write(version):  # Of a new length, or Python would trust its cached bytecode.
            path = pathlib.Path(sys.path[0], "library.py")
            path.write_text({LIBRARY!r}.format(version))
            importlib.invalidate_caches()

        write(1)
        import library
        old_task = ray.remote(lambda: library.version())
        ray.init(num_cpus=1)
        for version in (1, 22, 333):
            assert ray.get({USES[use]}) == version
            write({{1: 22, 22: 333}}.get(version))
            importlib.reload(library)
    """)
