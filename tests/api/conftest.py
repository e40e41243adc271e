import pytest

from api.engine import ray
from api.support import RESOURCES


@pytest.fixture(scope="module")
def cluster():
    context = ray.init(
        num_cpus=RESOURCES["CPU"],
        num_gpus=RESOURCES["GPU"],
        resources={"widget": RESOURCES["widget"]},
        object_store_memory=256 * 2**20,
        namespace="compat",
        include_dashboard=False,
    )
    yield context
    ray.shutdown()
