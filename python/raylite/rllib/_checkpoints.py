"""The files that an algorithm writes: checkpoints and exported policies.

Each is one .npz file, which records byte order and loads without pickle. The array `about` is JSON
with a version. Only a setting that JSON cannot hold, such as a class, is pickled.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from raylite._base import durable
from raylite._training import keyless, storage
from raylite._training.checkpoint import Checkpoint
from raylite._training.location import requiring_credentials
from raylite._training.storage import STAGING_FOLDER
from raylite.rllib import _standalone
from raylite.rllib._networks import MLP, Array, torch_order
from raylite.rllib._notices import notice
from raylite.rllib._policy import Policy, State
from raylite.util import pickling

VERSION = 2
FILE = "algorithm.npz"


def _write(path: Path, about: dict[str, Any], arrays: State) -> None:
    text = json.dumps(about, default=lambda scalar: scalar.item()).encode()
    with storage.writing(path.parent), storage.replacing(str(path)) as file:
        np.savez(file, **{"about": np.frombuffer(text, np.uint8), **arrays})  # type: ignore[arg-type]


def save(folder: str, about: dict[str, Any], settings: dict[str, Any], arrays: State) -> None:
    plain, pickled = {}, {}
    for name, value in settings.items():
        if _is_plain(value):
            plain[name] = value
            continue
        try:
            pickled[f"pickled/{name}"] = np.frombuffer(keyless.dumps(value), np.uint8)
        except Exception as error:  # The weights are worth saving all the same.
            notice(f"Checkpoints lack {name}, so give it to from_checkpoint(). The cause: {error}")
    about = {"version": VERSION, **about, "settings": plain}
    _write(Path(folder, FILE), about, {**arrays, **pickled})


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool) or isinstance(value, np.number)


@contextmanager
def located(given: Any) -> Iterator[Path]:
    """As `locate`, and for a URI or a `Checkpoint` in a store, yield a temporary copy."""
    given = getattr(given, "checkpoint", given)
    if isinstance(given, str) and "://" in given:
        given = Checkpoint(given)
    with given.as_directory() if isinstance(given, Checkpoint) else nullcontext(given) as folder:
        yield locate(folder)


def locate(given: Any) -> Path:
    """Return the checkpoint's folder. In a trial's or an experiment's folder, take the latest."""
    given = getattr(given, "checkpoint", given)
    path = Path(getattr(given, "path", given)).expanduser().absolute()
    if path.name == FILE and path.is_file():
        return path.parent
    levels = (
        [each for each in path.glob("*/" * depth + FILE) if each.parent.name != STAGING_FOLDER]
        for depth in range(3)
    )
    found = next(filter(None, levels), [])
    if not found:
        problem = f"has no {FILE}" if path.exists() else "does not exist"
        raise FileNotFoundError(
            f"The checkpoint {path} {problem}. Give a folder that save() or `rllib train` wrote."
        )
    if len(trials := sorted({each.parent.parent for each in found})) > 1:
        raise ValueError(f"{path} has checkpoints of several trials. Name one, as {trials[0]}.")
    return max(found, key=lambda each: (each.stat().st_mtime_ns, each)).parent


def load(folder: Path) -> tuple[dict[str, Any], State]:
    try:
        with (folder / FILE).open("rb") as stream, np.load(stream) as file:
            arrays = dict(file)
        about = json.loads(arrays.pop("about").tobytes())
        version = about["version"]
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(f"{folder / FILE} is damaged ({error}). Use an earlier one.") from None
    if version > VERSION:
        raise ValueError(f"A later raylite wrote the checkpoint {folder}. Upgrade this one.")
    return about, arrays


def settings_in(about: dict[str, Any], arrays: State, replaced: set[str]) -> dict[str, Any]:
    settings = dict(about["settings"])
    if about["version"] == 1 and settings.get("per_worker_exploration") is False:
        # Outside Ape-X, this counted transitions learnt from. It now counts steps sampled.
        frequency = settings["target_network_update_freq"] / settings["training_intensity"]
        settings["target_network_update_freq"] = round(frequency)
    for name, array in part_of(arrays, "pickled").items():
        if name not in replaced:
            try:
                with requiring_credentials():
                    settings[name] = pickling.loads(array.tobytes())
            except Exception as error:
                raise ValueError(
                    f"The checkpoint's {name} is code that does not load here ({error!r}). Give "
                    f"it anew: from_checkpoint(path, {name}=...)."
                ) from error
    return settings


def in_own_order(about: dict[str, Any], arrays: State, policy: Policy) -> State:
    """Version 1 kept the MLPs of a run with a GPU in PyTorch's order. The shapes must fit."""
    if about["version"] > 1 or not about["settings"].get("num_gpus"):
        return arrays
    arrays = dict(arrays)
    for name, model in policy.models.items():
        places = np.argsort(torch_order(model))
        adam = f"{name}_adam" if f"{name}_adam/mean" in arrays else "adam"
        for key in arrays.keys() & {
            f"policy/{name}",
            f"target/{name}",
            f"{adam}/mean",
            f"{adam}/square",
        }:
            arrays[key] = arrays[key][places]
    return arrays


def part_of(arrays: State, prefix: str) -> State:
    prefix += "/"
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def export(policy: Policy, folder: Path) -> None:
    actor, spaces = getattr(policy.actor, "host", policy.actor), policy.spaces
    if not isinstance(actor, MLP) or policy.config.get("num_atoms", 1) > 1:
        raise ValueError(
            "Only the built-in MLP can be exported for NumPy: not an LSTM, a convolution, a custom "
            "model, ELUs, a mix of activations or num_atoms above 1. Use save() and "
            "from_checkpoint()."
        )
    arrays: dict[str, Array] = {f"layer{n}": layer for n, layer in enumerate(actor.layers)}
    if policy.filter is not None:
        arrays.update(mean=policy.filter.mean, deviation=policy.filter.deviation)
    else:
        arrays.update(mean=np.zeros(1, "f"), deviation=np.full(1, 255**spaces.has_bytes, "f"))
    about = {
        "version": _standalone.VERSION,
        "observations": spaces.observations,
        "actions": spaces.actions,
        "is_normalized": policy.filter is not None,
        "layers": len(actor.layers),
        "activation": actor.activation,
        "outputs": spaces.action_size,
        "squash": policy.squashes,
        "mask": spaces.mask and [spaces.mask.start, spaces.mask.stop],
    }
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder / "policy.npz", about, arrays)
        with storage.replacing(str(folder / "policy.py")) as file:
            file.write(Path(_standalone.__file__).read_bytes())
        durable.sync(durable.parents(str(folder)))
