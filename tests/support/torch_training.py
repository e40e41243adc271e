"""A small model that is trained on ranks or serially, on the same batches."""

import os
import tempfile

import torch

from raylite import train
from raylite.train.torch import prepare_model

EPOCHS, STEPS, BATCH = 5, 4, 12


def new_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers).double()
    return model, torch.optim.Adam(model.parameters(), lr=0.05)


def take_step(model, optimizer, step, rank=0, size=1):
    seeded = torch.Generator().manual_seed(step)
    inputs = torch.randn(BATCH, 4, generator=seeded, dtype=torch.double)[rank::size]
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def training(before_step=lambda step: None):
    def loop():
        context, (model, optimizer), first = train.get_context(), new_model(), 0
        rank, size = context.get_world_rank(), context.get_world_size()
        if checkpoint := train.get_checkpoint():
            first, weights, moments = load(checkpoint)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        shared = prepare_model(model)
        for epoch in range(first, EPOCHS):
            for step in range(epoch * STEPS, (epoch + 1) * STEPS):
                before_step(step)
                loss = take_step(shared, optimizer, step, rank, size)
            with tempfile.TemporaryDirectory() as folder:
                state = epoch + 1, model.state_dict(), optimizer.state_dict()
                torch.save(state, os.path.join(folder, "state.pt"))
                saved = train.Checkpoint(folder) if rank == size - 1 else None
                train.report({"loss": loss, "size": size}, checkpoint=saved)

    return loop


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(os.path.join(folder, "state.pt"))


def check_equals_serial(result):
    model, optimizer = new_model()
    for step in range(EPOCHS * STEPS):
        take_step(model, optimizer, step)
    torch.testing.assert_close(load(result.checkpoint)[1], model.state_dict(), rtol=0, atol=1e-12)
