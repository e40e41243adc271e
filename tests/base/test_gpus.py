import pytest

from raylite._base.gpus import detect_gpu_count, visible_gpu_ids


@pytest.mark.parametrize(
    ("value", "ids"),
    [("", []), ("NoDevFiles", []), ("2, 0", ["2", "0"]), ("1,-1,2", ["1"]), ("GPU-a", ["GPU-a"])],
)
def test_the_variable_is_parsed(monkeypatch, value, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert visible_gpu_ids() == ids
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpu_ids() is None


@pytest.mark.parametrize(
    ("listed", "nodes", "value", "count"),
    [
        (0, [], "0,1", 0),
        (8, [], None, 0),
        (8, [3, 5], None, 2),
        (1, [0, 1, 2], None, 1),
        (0, [4], None, 1),
        (2, [0, 1], "", 0),
        (2, [0, 1], "1", 1),
        (2, [0, 1], "0,7,1", 1),
        (1, [0], "GPU-a,GPU-b", 1),
        (1, [0], "MIG-a,MIG-b", 2),
    ],
)
def test_only_usable_gpus_are_counted(tmp_path, monkeypatch, listed, nodes, value, count):
    for bus in range(listed):
        (tmp_path / f"proc/driver/nvidia/gpus/0000:0{bus}:00.0").mkdir(parents=True)
    (tmp_path / "dev").mkdir()
    for suffix in ["ctl", "-uvm", *nodes]:
        (tmp_path / f"dev/nvidia{suffix}").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if value is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert detect_gpu_count(str(tmp_path)) == count
