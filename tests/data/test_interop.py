"""Datasets to and from other libraries'. ci/libraries/data installs those that are missing here."""

import importlib.util

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow", reason="This needs the data extra.")

import raylite as ray
from raylite.data import extensions


@pytest.fixture(autouse=True)
def session(start):
    start()


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would count as a leak.
    return datasets


@pytest.fixture
def split(datasets):
    return datasets.Dataset.from_dict({"id": range(50), "text": [f"t{i}" for i in range(50)]})


def test_a_split_of_hugging_face_keeps_its_rows_and_their_order(split, monkeypatch):
    views = [
        split,
        split.shuffle(seed=1),
        split.select([7, 3, 3]),
        split.select([]),
        split.filter(lambda row: row["id"] % 3).train_test_split(0.25, seed=0)["test"],
        split.with_format(columns=["text"]),
        split.with_transform(lambda batch: {"twice": [2 * i for i in batch["id"]]}),
    ]
    for view in views:
        assert ray.data.from_huggingface(view).take_all() == list(view)
    assert ray.data.from_huggingface(split, override_num_blocks=3).materialize().num_blocks() == 3
    monkeypatch.setattr("raylite.data._interop._COPIED_BYTES", 100)
    in_pieces = ray.data.from_huggingface(views[1])
    assert in_pieces.num_blocks() > 5 and in_pieces.take_all() == list(views[1])


def test_an_iterable_dataset_of_hugging_face(split):
    stream = split.to_iterable_dataset(num_shards=4)
    for view in stream, stream.skip(3).take(20), stream.map(lambda row: {"next": row["id"] + 1}):
        assert ray.data.from_huggingface(view).take_all() == list(view)


def test_hugging_faces_arrays_become_lists(datasets):
    features = datasets.Features({"image": datasets.Array2D((2, 2), "float32")})
    split = datasets.Dataset.from_dict({"image": [np.eye(2)] * 2}, features).shuffle(seed=0)
    assert ray.data.from_huggingface(split).take_all() == [{"image": [[1, 0], [0, 1]]}] * 2


def test_the_wrong_thing_is_named(datasets, split):
    with pytest.raises(TypeError, match=r"dataset\['train'\]"):
        ray.data.from_huggingface(datasets.DatasetDict(train=split))
    with pytest.raises(TypeError, match="not str"):
        ray.data.from_huggingface("imdb")


@pytest.mark.parametrize("local_read", [False, True])
def test_from_torch(local_read):
    torch = pytest.importorskip("torch")

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 70

        def __getitem__(self, index):  # It never raises IndexError.
            return torch.full((2, 3), index)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(70))

    images = ray.data.from_torch(Images(), local_read).take_batch(100)["item"]
    assert images.shape == (70, 2, 3) and images[:, 0, 0].tolist() == list(range(70))
    assert ray.data.from_torch(Stream(), local_read).sum("item") == sum(range(70))
    pairs = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    vector, label = ray.data.from_torch(pairs, local_read).take_all()[1]["item"]
    assert (vector.tolist(), int(label)) == ([0, 1, 0], 1)


@pytest.fixture
def dask():
    dask = pytest.importorskip("dask")
    pytest.importorskip("dask.dataframe")
    with dask.config.set(scheduler=None):
        yield dask


def test_from_dask(dask):
    frame = dask.dataframe.from_dict({"x": range(10), "y": list("ababababab")}, npartitions=3)
    dataset = ray.data.from_dask(frame.assign(z=frame.x * 2).query("x > 3"))
    assert dataset.take_all() == [{"x": x, "y": "ab"[x % 2], "z": 2 * x} for x in range(4, 10)]
    totals = ray.data.from_dask(frame.groupby("y").x.sum().reset_index())
    assert totals.sort("y").take_all() == [{"y": "a", "x": 20}, {"y": "b", "x": 25}]
    with pytest.raises(TypeError, match="to_frame"):
        ray.data.from_dask(frame.x)


@pytest.mark.parametrize("scheduler", [None, "sync"])
def test_to_dask_gives_all_blocks_one_schema(dask, scheduler):
    dask.config.set(scheduler=scheduler)
    parts = [pa.table({"x": [1, 2], "y": [None, None]}), pa.table({"x": [3], "y": ["a"]})]
    frame = ray.data.from_arrow(parts).to_dask()
    assert frame.npartitions == 2
    assert (frame.x.sum().compute(), frame.y.dropna().compute().tolist()) == (6, ["a"])
    assert ray.data.from_dask(frame).count() == 3
    assert len(ray.data.range(5).filter(lambda row: False).to_dask().compute()) == 0
    assert dask.config.get("scheduler") == (scheduler or ray.util.dask.ray_dask_get)


def test_modin(start_python, tmp_path, monkeypatch):
    if importlib.util.find_spec("modin") is None:
        pytest.skip("This needs Modin.")
    ray.shutdown()
    monkeypatch.setenv("MODIN_ENGINE", "python")
    with pytest.raises(RuntimeError, match="raylite run"):
        ray.data.from_modin(None)
    monkeypatch.setenv("MODIN_ENGINE", "ray")
    script = tmp_path / "program.py"
    script.write_text("""if True:
        import modin.pandas, ray
        from modin.pandas.io import from_ray, to_ray

        ray.init(num_cpus=2)
        frame = ray.data.range(100, override_num_blocks=3).to_modin()
        assert frame.index.tolist() == frame["id"].tolist() == list(range(100))
        frame["twice"] = frame["id"] * 2
        rows = ray.data.from_modin(frame).take_all()
        assert rows == [{"id": i, "twice": 2 * i} for i in range(100)]
        assert from_ray(to_ray(frame))["twice"].sum() == 9900
    """)
    start_python("-m", "raylite", "run", script).finish()


def test_rays_names_for_tensors():
    even = extensions.ArrowTensorArray.from_numpy(np.ones((2, 3, 4), np.int8))
    ragged = extensions.ArrowTensorArray.from_numpy([np.ones((1, 2)), np.ones((3, 2))])
    dataset = ray.data.from_arrow(pa.table({"even": even, "ragged": ragged}))
    assert [row["ragged"].shape for row in dataset.take_all()] == [(1, 2), (3, 2)]
    fixed, variable = dataset.schema().base_schema.types
    assert fixed == extensions.ArrowTensorType((3, 4), pa.int8())
    assert variable == extensions.ArrowVariableShapedTensorType(pa.float64(), 2)
    assert isinstance(fixed, extensions.ArrowTensorTypeV2)
    assert isinstance(variable, extensions.ArrowVariableShapedTensorType)
    assert not isinstance(variable, extensions.ArrowTensorType)
