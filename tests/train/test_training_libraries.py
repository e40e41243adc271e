"""Lightning, Transformers, XGBoost and LightGBM on several ranks."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import raylite
from raylite import train
from support.training import fit, rank

pytestmark = pytest.mark.usefixtures("session")


def die_once(attempts, is_due):
    if is_due and rank() == 1 and attempts.add() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def test_lightning_ends_with_the_serial_weights_despite_a_kill(attempts, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    torch, glue = pytest.importorskip("torch"), train.lightning

    class Module(lightning.LightningModule):
        def __init__(self, is_mortal):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.is_mortal = torch.nn.Linear(3, 1).double(), is_mortal

        def training_step(self, batch):
            die_once(attempts, self.is_mortal and self.global_step == 9)
            loss = (self.layer(batch) - batch[:, :1].sin()).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    def loader(size):
        rows = torch.randn(32, 3, generator=torch.Generator().manual_seed(1), dtype=torch.double)
        sampler = torch.utils.data.SequentialSampler(rows)
        if size == 4:
            sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
        return torch.utils.data.DataLoader(rows, size, sampler=sampler)

    quiet = {"max_epochs": 4, "logger": False, "enable_checkpointing": False}

    def loop():
        trainer = lightning.Trainer(
            strategy=glue.RayDDPStrategy(),
            plugins=[glue.RayLightningEnvironment()],
            callbacks=[glue.RayTrainReportCallback()],
            **quiet,
        )
        with pytest.raises(RuntimeError, match="RayDDPStrategy"):
            glue.prepare_trainer(lightning.Trainer(**quiet))
        checkpoint = train.get_checkpoint()
        path = checkpoint and os.path.join(checkpoint.path, "checkpoint.ckpt")
        glue.prepare_trainer(trainer).fit(Module(True), loader(4), ckpt_path=path)

    result = fit(loop, trainer=train.torch.TorchTrainer)
    lightning.Trainer(**quiet).fit(serial := Module(False), loader(8))
    stored = torch.load(Path(result.checkpoint.path, "checkpoint.ckpt"))
    torch.testing.assert_close(stored["state_dict"], serial.state_dict(), rtol=0, atol=1e-12)
    assert result.metrics_dataframe["step"].tolist() == [4, 8, 12, 16]
    assert result.metrics["loss"] > 0 and attempts.count == 2


@pytest.mark.parametrize("reads_shards", [False, True])
def test_transformers_ends_with_the_same_weights_despite_a_kill(reads_shards, attempts, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    glue = train.huggingface.transformers
    tokens = np.random.default_rng(0).integers(20, size=(33, 6))
    rows = [{"input_ids": each, "labels": each} for each in tokens]

    def loop(config):
        class Mortal(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                die_once(attempts, config["dies"] and state.global_step == 12)

        transformers.set_seed(0)
        sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        arguments = transformers.TrainingArguments(
            tmp_path / str(config["dies"]),
            max_steps=15,
            save_steps=5,
            logging_steps=5,
            per_device_train_batch_size=4,
            learning_rate=0.01,
            report_to=[],
        )
        data = train.get_dataset_shard().iter_torch_batches(batch_size=4) if reads_shards else rows
        callbacks = [glue.RayTrainReportCallback(), Mortal()]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        checkpoint = train.get_checkpoint()
        glue.prepare_trainer(trainer).train(checkpoint and f"{checkpoint.path}/checkpoint")
        total = sum(each.sum().item() for each in model.parameters())
        assert total == train.collective.broadcast_from_rank_zero(total)

    datasets = {"train": raylite.data.from_items(rows)} if reads_shards else {}
    settings = {"trainer": train.torch.TorchTrainer, "datasets": datasets}
    results = [fit(loop, train_loop_config={"dies": dies}, **settings) for dies in (False, True)]
    calm, disturbed = (Path(each.checkpoint.path, "checkpoint") for each in results)
    assert {"rng_state_0.pth", "rng_state_1.pth"} < set(os.listdir(calm))
    assert (results[1].metrics["step"], attempts.count) == (15, 2)
    weights = [(each / "model.safetensors").read_bytes() for each in (calm, disturbed)]
    assert weights[0] == weights[1]


def test_transformers_evaluates_every_row_of_uneven_shards(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def loop():
        sizes = {"vocab_size": 20, "n_positions": 2, "n_embd": 8, "n_layer": 1, "n_head": 2}
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)),
            transformers.TrainingArguments(tmp_path, report_to=[]),
            eval_dataset=train.get_dataset_shard().iter_torch_batches(batch_size=4),
            compute_metrics=lambda seen: {"rows": sorted(seen.label_ids[:, 0].tolist())},
        )
        return train.huggingface.transformers.prepare_trainer(trainer).evaluate()["eval_rows"]

    rows = [{"input_ids": np.array([n, 1]), "labels": np.array([n, 1])} for n in range(17)]
    datasets = {"test": raylite.data.from_items(rows)}
    result = fit(loop, trainer=train.torch.TorchTrainer, datasets=datasets)
    assert result.return_value == list(range(17))


def halves():
    """Neither rank's rows show the whole relation, since the first 64 go to rank 0."""
    values = [{"x": float(x), "y": float(x >= 64) * 10} for x in range(128)]
    return {"train": raylite.data.from_items(values)}


def shard():
    return train.get_dataset_shard("train").materialize().to_pandas()


def test_xgboost_builds_one_model_despite_a_kill(attempts):
    xgboost = pytest.importorskip("xgboost")
    callback = train.xgboost.RayTrainReportCallback

    def loop():
        class Mortal(xgboost.callback.TrainingCallback):
            def after_iteration(self, model, *_):
                die_once(attempts, model.num_boosted_rounds() == 8)

        model = (checkpoint := train.get_checkpoint()) and callback.get_model(checkpoint)
        rounds, frame = 20 - (model.num_boosted_rounds() if model else 0), shard()
        rows = xgboost.DMatrix(frame[["x"]], frame["y"])
        hooks = [callback(frequency=5), Mortal()]
        options = {"evals": [(rows, "train")], "xgb_model": model, "verbose_eval": False}
        xgboost.train({}, rows, rounds, callbacks=hooks, **options)

    result = fit(loop, trainer=train.xgboost.XGBoostTrainer, datasets=halves())
    model = callback.get_model(result.checkpoint)
    assert model.inplace_predict(np.array([[5.0], [120.0]])) == pytest.approx([0, 10], abs=0.05)
    assert (model.num_boosted_rounds(), attempts.count) == (20, 2)
    assert len(result.metrics_dataframe["train-rmse"]) == 20


def test_lightgbm_builds_one_model_or_says_why_not():
    lightgbm = pytest.importorskip("lightgbm")
    glue = train.lightgbm

    def loop(config):
        frame = glue.normalize_pandas_for_lightgbm(shard())
        rows = lightgbm.Dataset(frame[["x"]], frame["y"])
        network = glue.get_network_params() if config["connects"] else {}
        params = {"learning_rate": 0.5, "verbose": -1, **network}
        # By its own rows, rank 1 would stop early, and rank 0 would wait for it.
        held_out = lightgbm.Dataset(frame[["x"]], 5 + frame["x"] * (3 - 3 * rank()), reference=rows)
        hooks = [lightgbm.early_stopping(2), glue.RayTrainReportCallback()]
        lightgbm.train(params, rows, 20, [held_out], callbacks=hooks)

    def rows():
        values = [{"x": float(x % 2), "y": x % 2 + 10.0 * (x >= 64)} for x in range(128)]
        return raylite.data.from_items(values)

    settings = {"trainer": glue.LightGBMTrainer, "datasets": {"train": rows}}
    result = fit(loop, train_loop_config={"connects": True}, **settings)
    model = glue.RayTrainReportCallback.get_model(result.checkpoint)
    assert model.predict(np.array([[0.0], [1.0]])) == pytest.approx([5, 6], abs=0.01)
    with pytest.raises(train.WorkerGroupError, match="a model of its own"):
        fit(loop, train_loop_config={"connects": False}, **settings)
    with pytest.raises(ValueError, match="takes a training function"):
        glue.LightGBMTrainer(label_column="y")
