"""Training with `torch.distributed`."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from zlib import crc32

import numpy as np

from raylite._base.extras import import_extra
from raylite._base.validators import nonempty_text, optional, require
from raylite._training import devices
from raylite._training.checks import check_number
from raylite.train import _session
from raylite.train._worker_group import WorkerGroup
from raylite.train.backend import Backend, BackendConfig
from raylite.train.data_parallel_trainer import DataParallelTrainer
from raylite.util.collective import _network

torch = import_extra("torch", "raylite.train.torch", "train")
_data: Any = torch.utils.data

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]

_store: Any = None  # In rank 0, the server at which the ranks meet.


@dataclass
class TorchConfig(BackendConfig):
    """The settings of the workers' process group.

    Args:
        backend: As for `init_process_group`. The default is "nccl" with GPUs, and else "gloo".
        init_method: "env" or "tcp". Either way, `MASTER_ADDR` and the like are set.
        timeout_s: How long a rank waits in a collective before it raises.
    """

    backend: str | None = None
    init_method: str = "env"
    timeout_s: float = 1800

    # DDP and every optimizer import the second, which takes as long as the first.
    _imports = ("torch", "torch._dynamo", __name__)

    def __post_init__(self) -> None:
        optional(nonempty_text)("backend", self.backend)
        check_number("timeout_s", self.timeout_s, 0.001)
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f"init_method must be 'env' or 'tcp', not {self.init_method!r}.")

    @property
    def backend_cls(self) -> type[Backend]:
        return _TorchBackend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[Any]]:
        return _on_own_device


class _TorchBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        host, port = worker_group.execute_single(0, _serve_store, backend_config.timeout_s)
        worker_group.execute(_join, host, port, backend_config.backend, backend_config.timeout_s)

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        worker_group.execute(_leave)


def _serve_store(timeout_s: float) -> tuple[str, int]:
    global _store
    host = _session.required("A backend").info.host
    _store = _network.serve_store(host, timedelta(seconds=timeout_s))
    return host, _store.port


def _join(host: str, port: int, backend: str | None, timeout_s: float) -> None:
    session, timeout = _session.required("A backend"), timedelta(seconds=timeout_s)
    info, device = session.info, get_device()
    variables = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "RANK": info.world_rank,
        "WORLD_SIZE": info.world_size,
        "LOCAL_RANK": info.local_rank,
        "LOCAL_WORLD_SIZE": info.local_world_size,
        "NODE_RANK": info.node_rank,
        "ACCELERATE_TORCH_DEVICE": device,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if device.type == "cpu":  # Each rank of Transformers would otherwise train alone.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    _network.use_interface_of(info.host)
    devices.current = str(device)
    with _on_own_device():
        torch.distributed.init_process_group(
            backend or ("gloo" if device.type == "cpu" else "nccl"),
            store=torch.distributed.PrefixStore(
                "default_pg", _store or torch.distributed.TCPStore(host, port, timeout=timeout)
            ),
            rank=info.world_rank,
            world_size=info.world_size,
            timeout=timeout,
        )


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@contextmanager
def _on_own_device() -> Iterator[None]:
    """CUDA's current device belongs to a thread."""
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)
    yield


class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose workers form PyTorch's default process group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        torch_config: TorchConfig | None = None,
        **settings: Any,
    ) -> None:
        require("torch_config", torch_config, (TorchConfig, type(None)), "a TorchConfig")
        config = torch_config or TorchConfig()
        super().__init__(train_loop_per_worker, backend_config=config, **settings)


def get_devices() -> list[Any]:
    """Return this rank's GPUs, or else the CPU."""
    gpus = _session.required("get_device()").gpus
    if gpus and not torch.cuda.is_available():
        raise RuntimeError(
            f"This worker was given a GPU, but its PyTorch ({torch.__version__}) cannot use one. "
            "Install a build for CUDA or ROCm and check the driver, or set use_gpu=False."
        )
    return [torch.device("cuda", index) for index in gpus] or [torch.device("cpu")]


def get_device() -> Any:
    """Return this rank's first GPU, or else the CPU."""
    return get_devices()[0]


def prepare_model(
    model: Any,
    move_to_device: Any = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Move a model to this rank's device, and with several ranks, wrap it to share gradients.

    Args:
        move_to_device: False, True, or a `torch.device`.
        parallel_strategy: "ddp", "fsdp" (on GPUs), or None for no wrapper.
    """
    info = _session.required("prepare_model()").info
    require("model", model, (torch.nn.Module,), "a torch.nn.Module")
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(
            f"parallel_strategy must be 'ddp', 'fsdp' or None, not {parallel_strategy!r}."
        )
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    model, options = model.to(device) if move_to_device else model, parallel_strategy_kwargs or {}
    if parallel_strategy is None or info.world_size == 1:
        return model
    if parallel_strategy == "ddp":
        ids = {} if device.type == "cpu" else {"device_ids": [device]}
        return torch.nn.parallel.DistributedDataParallel(model, **{**ids, **options})
    if device.type == "cpu":
        raise RuntimeError("FSDP needs GPUs. Set use_gpu=True, or parallel_strategy='ddp'.")
    fsdp = import_extra("torch.distributed.fsdp", "FSDP", "train")
    return fsdp.FullyShardedDataParallel(model, **options)


def prepare_data_loader(
    data_loader: Any,
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """Return a loader of this rank's share of the samples, on its device.

    To shuffle anew in each epoch, call `loader.sampler.set_epoch(epoch)`. A loader over an
    `IterableDataset`, or with a `DistributedSampler`, keeps its samples.

    Args:
        auto_transfer: Whether copies to a GPU are made without waiting for them.
    """
    info = _session.required("prepare_data_loader()").info
    require("data_loader", data_loader, (_data.DataLoader,), "a DataLoader")
    samplers = data_loader.sampler, getattr(data_loader.batch_sampler, "sampler", None)
    is_divided = isinstance(data_loader.dataset, _data.IterableDataset) or any(
        isinstance(sampler, _data.DistributedSampler) for sampler in samplers
    )
    if add_dist_sampler and info.world_size > 1 and not is_divided:
        data_loader = _divided(data_loader, info)
    elif type(data_loader.sampler) in (_data.RandomSampler, _data.SequentialSampler):
        data_loader.sampler.set_epoch = _ignore_epoch  # A run may shrink to one rank.
    if move_to_device and (device := get_device()).type != "cpu":
        return _OnDevice(data_loader, device, auto_transfer)
    return data_loader


def _divided(loader: Any, info: _session.RankInfo) -> Any:
    if loader.batch_sampler is not None and loader.batch_size is None:
        raise ValueError(
            "A DataLoader with a batch_sampler cannot be divided among the ranks. Build that on a "
            "DistributedSampler, or pass add_dist_sampler=False if it divides the samples itself."
        )
    old, place = loader.sampler, (info.world_size, info.world_rank)
    is_shuffled = type(old) is _data.RandomSampler and not old.replacement
    is_plain = is_shuffled or type(old) is _data.SequentialSampler
    if is_plain and len(old) == len(loader.dataset):
        sampler = _data.DistributedSampler(loader.dataset, *place, shuffle=is_shuffled)
    else:
        sampler = _DividedSampler(old, *place)
    # A copy keeps a subclass and its every option. DataLoader forbids setting these two.
    divided = object.__new__(type(loader))
    vars(divided).update(vars(loader), sampler=sampler, _iterator=None)
    if loader.batch_size is not None:
        batches = _data.BatchSampler(sampler, loader.batch_size, loader.drop_last)
        vars(divided)["batch_sampler"] = batches
    return divided


class _DividedSampler(_data.DistributedSampler):  # type: ignore[misc]
    """Deals out what another sampler draws, such as a subset. All ranks draw with the same seed."""

    def __init__(self, sampler: Any, world_size: int, rank: int) -> None:
        super().__init__(range(len(sampler)), world_size, rank, shuffle=False)
        self._sampler = copy(sampler)
        if isinstance(getattr(sampler, "generator", None), torch.Generator):
            self._sampler.generator = torch.default_generator

    def __iter__(self) -> Iterator[Any]:
        getattr(self._sampler, "set_epoch", _ignore_epoch)(self.epoch)
        with _seeded(self.epoch):
            drawn = list(self._sampler)
        self.set_epoch(self.epoch + 1)  # The same draw each time might leave samples out for good.
        if not type(self._sampler).__module__.startswith(("torch.", "builtins")):
            session, digest = _session.required("A divided loader"), crc32(repr(drawn).encode())
            if len(set(session.meet("iter(loader)", digest))) > 1:
                raise ValueError(
                    f"The loader's {type(self._sampler).__name__} draws other samples on each "
                    "rank, so they cannot be dealt out. If it divides them itself, give "
                    "prepare_data_loader add_dist_sampler=False. Otherwise seed it alike on all."
                )
        return (drawn[index] for index in super().__iter__())


def _ignore_epoch(epoch: int) -> None:
    pass


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for set_seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
                set_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class _OnDevice(_data.DataLoader):  # type: ignore[misc]
    def __init__(self, loader: Any, device: Any, non_blocking: bool) -> None:
        self.__dict__.update(vars(loader), _moving=(loader, device, non_blocking))

    def __len__(self) -> int:
        return len(self._moving[0])

    def __iter__(self) -> Iterator[Any]:
        loader, *how = self._moving
        return (devices.moved(batch, *how) for batch in loader)


def enable_reproducibility(seed: int = 0) -> None:
    """Seed PyTorch, NumPy and `random`, and let PyTorch use only deterministic algorithms."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS repeats its results only with this.
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
