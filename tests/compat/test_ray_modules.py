"""The modules named `ray...`, and the private names that libraries use."""


def test_the_modules_are_named_ray_and_hold_raylites_own_objects(run_unchanged):
    run_unchanged("""
        import importlib.metadata, importlib.util, pickle, pkgutil
        from unittest import mock
        import ray, raylite

        assert ray.__name__ == ray.__spec__.name == "ray" and ray.util.__name__ == "ray.util"
        assert ray.__version__ == importlib.metadata.version("ray") == "2.61.0"
        assert raylite.__version__ != ray.__version__
        assert all(each.version != "2.61.0" or each.read_text("RECORD")
                   for each in importlib.metadata.distributions())
        assert ray.ObjectRef is ray.ObjectID is ray._raylet.ObjectRef is raylite.ObjectRef
        assert ray.exceptions.RayTaskError is raylite.exceptions.RayTaskError
        assert pickle.loads(pickle.dumps(ray.util)) is ray.util
        assert "remote" in dir(ray)

        for found in pkgutil.iter_modules(raylite.util.__path__):
            if not found.name.startswith("_"):
                try:
                    ours = importlib.import_module(f"raylite.util.{found.name}")
                except ImportError:  # It needs an extra.
                    continue
                theirs = importlib.import_module(f"ray.util.{found.name}")
                for name in ours.__all__:
                    assert getattr(theirs, name) is getattr(ours, name), name

        names = {}
        exec("from ray import *; from ray.exceptions import *", names)
        assert {"get", "ObjectID", "GetTimeoutError"} <= set(names) and "map" not in names

        with mock.patch("ray.put") as patched:
            assert ray.put is patched and raylite.put is not patched
        assert ray.put is raylite.put
    """)


def test_a_lazy_import_works_as_in_prefect(run_unchanged):
    run_unchanged("""
        import importlib.util, pickle, sys

        spec = importlib.util.find_spec("ray")
        ray = sys.modules["ray"] = importlib.util.module_from_spec(spec)
        importlib.util.LazyLoader(spec.loader).exec_module(ray)
        assert not ray.is_initialized() and pickle.loads(pickle.dumps(ray)) is ray
    """)


def test_placement_group_is_a_function_and_a_module(run_unchanged):
    run_unchanged("""
        import ray.util.placement_group
        from ray.util.placement_group import PlacementGroup, placement_group
        from ray.util import placement_group as also
        import raylite

        assert ray.util.placement_group is raylite.util.placement_group is also is placement_group
        assert callable(also) and isinstance(PlacementGroup, type)
    """)


def test_a_missing_part_says_so(run_unchanged):
    run_unchanged("""
        import importlib.util
        import ray

        for statement, name in [
            ("import ray.llm", "ray.llm"),
            ("from ray.serve import llm", "ray.serve.llm"),
            ("from ray.llm.batch import Processor", "ray.llm"),
            ("from ray.util.client.server import server", "ray.util.client.server"),
            ("from ray.exceptions import Nothing", "ray.exceptions.Nothing"),
            ("import ray._client", "ray._client"),
        ]:
            try:
                exec(statement, {})
            except ImportError as error:
                assert f"raylite has no {name}. " in str(error), error
            else:
                raise AssertionError(statement)
        assert not hasattr(ray, "llm") and importlib.util.find_spec("ray.llm") is None
        assert importlib.util.find_spec("ray.util.annotations") is not None
    """)


def test_the_private_name_that_a_datasink_needs(run_unchanged):
    run_unchanged("""
        import ray
        from ray.data._internal.execution.interfaces import TaskContext
        from ray.data._internal.execution.interfaces.task_context import TaskContext as Same

        class Sink(ray.data.Datasink):
            def write(self, blocks, ctx):
                return isinstance(ctx, TaskContext)

            def on_write_complete(self, result):
                self.answers = set(result.write_returns)

        ray.data.range(3).write_datasink(sink := Sink())
        assert sink.answers == {True} and Same is TaskContext
    """)


def test_private_names(run_unchanged):
    run_unchanged("""
        import queue, warnings
        import ray, raylite
        from ray import cloudpickle, ray_constants
        from ray._private import state
        from ray._private.services import get_node_ip_address

        def role():
            return ray.worker.global_worker.connected, ray._private.worker.global_worker.mode

        assert role() == (False, None)
        ray.init(num_cpus=2, _redis_password=ray_constants.REDIS_DEFAULT_PASSWORD)
        (node,) = ray.state.nodes()
        assert get_node_ip_address() == node["NodeManagerAddress"]
        assert state.node_ids() == [state.current_node_id()]
        assert state.current_node_id() in ray.cluster_resources()
        assert state.available_resources_per_node()[node["NodeID"]]["CPU"] == 2
        assert state.state.total_resources_per_node() == {node["NodeID"]: ray.cluster_resources()}
        assert role() == (True, ray.SCRIPT_MODE)
        assert ray.get(ray.remote(role).remote()) == (True, ray.WORKER_MODE)
        assert ray.get(cloudpickle.loads(cloudpickle.dumps(lambda r=ray.put(3): r))()) == 3

        @ray.remote
        def divide(a, b=1):
            return divmod(a, b)

        assert divide._function(7) == (7, 0)
        assert ray.get(divide._remote([7], {"b": 2}, num_returns=2, name=None)) == [3, 1]
        outcomes = queue.SimpleQueue()
        divide.remote(7)._on_completed(outcomes.put)
        assert outcomes.get() == (7, 0)
        divide.remote(7, 0)._on_completed(outcomes.put)
        assert isinstance(outcomes.get(), ZeroDivisionError)

        @ray.remote
        class Actor:
            def ids(self):
                context = ray.get_runtime_context()
                return context.actor_id, context.current_actor._actor_id

        actor = Actor._remote(name="one")
        own, from_handle = ray.get(actor.ids._remote())
        assert own == from_handle == actor._actor_id == ray.get_actor("one")._actor_id
        assert own == ray.ActorID.from_hex(own.hex()) and ray.ActorID.nil().is_nil()
        assert isinstance(own, ray.ActorID) and not isinstance(own, ray.NodeID)
        assert isinstance(Actor.__ray_actor_class__, type)

        with warnings.catch_warnings(record=True) as caught:
            ray.internal.free([ray.put(1)])
            ray.internal.free(ray.put(1))
        assert ["delete the refs" in str(each.message) for each in caught] == [True]
        assert [ray.util.log_once(key) for key in "aab"] == [True, False, True]
        ray.util.debug.reset_log_once("a")
        assert [ray.util.log_once(key) for key in "ab"] == [True, False]
        assert not hasattr(raylite, "ObjectID") and not hasattr(raylite, "state")
    """)


def test_the_argument_of_a_tasks_error_is_its_cause(run_unchanged):
    run_unchanged("""
        import ray

        @ray.remote
        def look_up(depth):
            return ray.get(look_up.remote(depth - 1)) if depth else {}["key"]

        ray.init(num_cpus=1)
        for depth in (0, 1):
            try:
                ray.get(look_up.remote(depth))
            except KeyError as error:
                (cause,) = error.args
                assert type(cause) is KeyError and cause.args == ("key",), cause
                error.args = ("with more detail",)
                assert error.args == ("with more detail",)
            else:
                raise AssertionError
    """)


def test_annotations(run_unchanged):
    run_unchanged("""
        import warnings
        from ray.util import annotations
        from ray.util.annotations import Deprecated, DeveloperAPI, PublicAPI

        marks = PublicAPI, PublicAPI(stability="beta"), DeveloperAPI, DeveloperAPI(), Deprecated
        assert all(mark(len) is len for mark in marks)
        old = Deprecated(message="Use New.", warning=True)

        @old
        class Old:
            @old
            def method(self):
                return 1

            @old
            @property
            def size(self):
                return 2

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            instance = Old()
            assert (instance.method(), instance.size) == (1, 2)
        assert [each.category for each in caught] == [annotations.RayDeprecationWarning] * 3
        assert str(caught[0].message) == "Old is deprecated. Use New."
    """)


def test_an_installed_ray_command_is_raylites(run_unchanged):
    command = "from ray.scripts.scripts import main; raise SystemExit(main())"
    assert run_unchanged(command, "--version").stdout.startswith("raylite ")
