"""Reads a table with Data, trains on two ranks, tunes the learning rate, and serves the best model.

    python examples/train_to_serve.py points.csv   # needs raylite[data,serve,train]
    curl localhost:8000 -d '{"x": 0.1, "y": -0.2}'

The table has the numbers `x` and `y`, and `inside`, which is 0 or 1. If the file does not exist,
the program writes one of points in and around a circle.
"""

import os
import sys
import tempfile

import numpy as np
import torch
from starlette.responses import PlainTextResponse

import raylite as ray
from raylite import serve, train, tune
from raylite.train.torch import TorchTrainer, prepare_model


def new_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def batches(name):
    for batch in train.get_dataset_shard(name).iter_torch_batches(
        batch_size=32, dtypes=torch.float
    ):
        yield torch.stack([batch["x"], batch["y"]], 1), batch["inside"][:, None]


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, "state.pt"))


def train_on_rank(config):
    torch.manual_seed(0)
    model, first_epoch = new_model(), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        first_epoch = state["epoch"] + 1
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    shared = prepare_model(model)
    for epoch in range(first_epoch, config["epochs"]):
        for points, labels in batches("train"):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(shared(points), labels).backward()
            optimizer.step()
        with torch.no_grad():
            hits = torch.cat([(model(points) > 0) == labels for points, labels in batches("test")])
        with tempfile.TemporaryDirectory() as folder:
            state = {
                "epoch": epoch,
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
            }
            torch.save(state, os.path.join(folder, "state.pt"))
            saved = train.Checkpoint(folder) if train.get_context().get_world_rank() == 0 else None
            train.report({"accuracy": hits.float().mean()}, checkpoint=saved)


@serve.deployment
class Classifier:
    def __init__(self, weights):
        self.model = new_model()
        self.model.load_state_dict(weights)

    async def __call__(self, request):
        try:
            point = await request.json()
            inputs = torch.tensor([float(point["x"]), float(point["y"])])
        except (KeyError, TypeError, ValueError):
            return PlainTextResponse('Send {"x": 0.1, "y": -0.2}.', 400)
        return {"inside": self.model(inputs).sigmoid().item()}


def best_weights(path):
    if not os.path.exists(path):
        points = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
        table = np.c_[points, np.hypot(*points.T) < 0.7]
        np.savetxt(path, table, "%g", ",", header="x,y,inside", comments="")
    rows, held_out = ray.data.read_csv(path).train_test_split(0.2, shuffle=True, seed=0)
    trainer = TorchTrainer(
        train_on_rank,
        train_loop_config={"epochs": 8},
        scaling_config=train.ScalingConfig(num_workers=2),
        datasets={"train": rows, "test": held_out},
        dataset_config=train.DataConfig(datasets_to_split=["train"]),
    )
    space = {"train_loop_config": {"lr": tune.grid_search([0.001, 0.01, 0.05])}}
    best = tune.Tuner(trainer, param_space=space).fit().get_best_result("accuracy", "max")
    print(f"Serving {best.config}, with an accuracy of {best.metrics['accuracy']:.3f}.")
    return load(best.checkpoint)["model"]


if __name__ == "__main__":
    serve.run(Classifier.bind(best_weights(sys.argv[1])), blocking=True)
