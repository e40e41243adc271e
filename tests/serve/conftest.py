import pytest

import raylite
from raylite import serve
from support import wait_until
from support.cluster_fixtures import check_empty, cluster, folder, machine, network  # noqa: F401
from support.deployments import light
from support.serving import Client


@pytest.fixture(scope="module")
def session():
    raylite.init("local", num_cpus=2, resources={"widget": 1})
    yield
    raylite.shutdown()


@pytest.fixture
def start_serve(session):
    """`start_serve(**http_options)` returns a client. Afterwards none of Serve's actors is left."""

    def start_serve(**http_options):
        serve.start(http_options={"port": 0, **http_options})
        return Client(int(serve.status().url.rpartition(":")[2]))

    yield start_serve
    serve.shutdown()
    wait_until(lambda: not raylite.util.list_named_actors(all_namespaces=True))


@pytest.fixture
def http(start_serve):
    return start_serve()


@pytest.fixture(params=["direct", "forwarded"])
def run(request):
    """Deploys at /. Beside a second application, the proxy takes the requests and forwards them."""

    def run(app):
        if request.param == "forwarded" and "other" not in serve.status().applications:
            serve.run(light(lambda: "other").bind(), name="other", route_prefix="/other")
        return serve.run(app)

    return run
