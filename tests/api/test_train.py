"""What Train shares with Ray Train. Ray starts slowly, so each run shows several things."""

import importlib
import os
from pathlib import Path

import pytest

from api.engine import ENGINE, ray
from support.training import count_to, files_in, fit, rank, report_files, steps_in, train

pytestmark = pytest.mark.usefixtures("cluster")


class Recorder(train.UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        with self.path.open("a") as file:
            print(run_context.run_config.name, metrics, checkpoint is not None, file=file)


def test_ranks_know_their_places_and_their_files_are_joined(tmp_path):
    def loop(config):
        context, together = (
            train.get_context(),
            importlib.import_module(f"{ENGINE}.train.collective"),
        )
        place = [
            context.get_world_size(),
            context.get_local_rank(),
            context.get_local_world_size(),
            context.get_node_rank(),
            context.get_experiment_name(),
            config["lr"],
            together.broadcast_from_rank_zero(f"of {rank()}"),
            os.environ["COLOUR"],
            ray.get_runtime_context().get_assigned_resources()["widget"],
        ]
        assert train.get_checkpoint() is None
        together.barrier()
        train.report({"rank": rank()})
        report_files({"rank": rank()}, {f"shards/{rank()}.json": place, "common.json": 1})
        return f"from {rank()}"

    result = fit(
        loop,
        name="places",
        train_loop_config={"lr": 0.5},
        scaling={"resources_per_worker": {"CPU": 1, "widget": 1}},
        worker_runtime_env={"env_vars": {"COLOUR": "red"}},
        callbacks=[Recorder(tmp_path / "calls")],
    )
    assert files_in(result.checkpoint) == {
        "common.json": 1,
        "shards/0.json": [2, 0, 2, 0, "places", 0.5, "of 0", "red", 1],
        "shards/1.json": [2, 1, 2, 0, "places", 0.5, "of 0", "red", 1],
    }
    assert (result.metrics, result.error, result.return_value) == ({"rank": 0}, None, "from 0")
    assert Path(result.checkpoint.path).parent == Path(result.path)
    assert Path(result.path).name == "places"
    assert (tmp_path / "calls").read_text().splitlines() == [
        f"places [{{'rank': 0}}, {{'rank': 1}}] {has_checkpoint}"
        for has_checkpoint in (False, True)
    ]


def test_the_best_and_the_latest_checkpoints_are_kept():
    def loop():
        for step, loss in enumerate([3, 1, 4, 2, 5]):
            files = {"step.json": step} if rank() == 1 else {}
            report_files({"loss": loss}, files, checkpoint_dir_name=f"step-{step}")
        train.report({"loss": 0})

    keep = train.CheckpointConfig(2, "loss", "min")
    result = fit(loop, checkpoint_config=keep)
    for each in (result, train.Result.from_path(result.path)):
        assert {1, 2} <= {metrics["loss"] for _, metrics in each.best_checkpoints} <= {1, 2, 5}
        assert files_in(each.get_best_checkpoint("loss", "min")) == {"step.json": 1}
    assert (result.metrics, Path(result.checkpoint.path).name) == ({"loss": 5}, "step-4")
    assert sorted(path.name for path in Path(result.path).glob("step-*")) == [
        "step-1",
        "step-3",
        "step-4",
    ]


def test_failures_are_retried_and_a_run_goes_on_under_its_name(attempts):
    def fail(step):
        if step == 2 and rank() == 1 and attempts.add() <= 2:
            raise KeyError("bad batch")

    once_more = train.FailureConfig(max_failures=1)
    with pytest.raises(train.WorkerGroupError, match="bad batch") as raised:
        fit(count_to(4, fail), name="again", failure_config=once_more)
    assert isinstance(raised.value, train.TrainingFailedError)
    assert list(raised.value.worker_failures) == [1]
    assert isinstance(raised.value.worker_failures[1], KeyError)
    assert attempts.count == 2
    result = fit(count_to(4, fail), name="again")
    assert steps_in(result) == [0, 1, 2, 3]
    assert len(result.best_checkpoints) == 4


def test_datasets_are_divided_or_read_whole():
    def loop():
        def ids(name):
            batches = train.get_dataset_shard(name).iter_batches(batch_size=7)
            return [int(each) for batch in batches for each in batch["id"]]

        report_files({}, {f"{rank()}.json": [ids("train"), ids("train"), ids("all")]})

    data = importlib.import_module(f"{ENGINE}.data")
    datasets = {"train": data.range(40), "all": lambda: data.range(5)}
    result = fit(loop, datasets=datasets, dataset_config=train.DataConfig(["train"]))
    first, second = files_in(result.checkpoint).values()
    for epoch in (0, 1):
        assert sorted(first[epoch] + second[epoch]) == list(range(40))
        assert len(first[epoch]) == 20
    assert sorted(first[2]) == sorted(second[2]) == list(range(5))


def test_a_trainer_reports_to_the_trial_that_runs_it(tmp_path):
    tune = importlib.import_module(f"{ENGINE}.tune")
    integration = importlib.import_module(f"{ENGINE}.tune.integration.ray_train")

    def trial(config):
        name = tune.get_context().get_trial_id()
        fit(count_to(config["steps"]), 1, name=name, callbacks=[integration.TuneReportCallback()])

    results = tune.Tuner(
        trial,
        param_space={"steps": tune.grid_search([2, 3])},
        run_config=tune.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    assert sorted(each.metrics["training_iteration"] for each in results) == [2, 3]
    best = results.get_best_result("step", "max").metrics["checkpoint_path"]
    assert len(files_in(train.Checkpoint(best))["0.json"]) == 3


def test_pytorch_is_set_up_and_loaders_are_divided():
    torch = pytest.importorskip("torch", reason="This needs the train extra.")
    glue = importlib.import_module(f"{ENGINE}.train.torch")

    def loop():
        loader = glue.prepare_data_loader(torch.utils.data.DataLoader(range(7), batch_size=3))
        loader.sampler.set_epoch(1)
        model = glue.prepare_model(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(rank() + 1)])).backward()
        seen = {
            "batches": [batch.tolist() for batch in loader],
            "gradient": model.module.weight.grad.item(),
            "setting": [str(glue.get_device()), torch.distributed.get_backend(), len(loader)],
            "variables": [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")],
        }
        report_files({}, {f"{rank()}.json": seen})

    result = fit(loop, trainer=glue.TorchTrainer, torch_config=glue.TorchConfig(timeout_s=120))
    same = {"gradient": 1.5, "setting": ["cpu", "gloo", 2]}
    assert files_in(result.checkpoint) == {
        "0.json": {"batches": [[0, 2, 4], [6]], "variables": ["0", "0", "2"], **same},
        "1.json": {"batches": [[1, 3, 5], [0]], "variables": ["1", "1", "2"], **same},
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 0},
        {"num_workers": (3, 2)},
        {"resources_per_worker": {"GPU": 1}},
        {"num_workers": 2, "label_selector": [{}]},
    ],
    ids=str,
)
def test_impossible_scaling_is_refused(settings):
    with pytest.raises(ValueError, match=r"workers|use_gpu"):
        train.ScalingConfig(**settings)
