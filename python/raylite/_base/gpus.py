"""Counts NVIDIA GPUs from files alone: initialising CUDA is slow and makes forking unsafe."""

import os

from raylite._base.cgroups import list_folder


def visible_gpu_ids() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, or None if it is unset."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return None
    ids = []
    for entry in map(str.strip, value.split(",")):
        # CUDA ignores an invalid entry and all that follow. Slurm spells "none" as NoDevFiles.
        if entry in ("", "NoDevFiles") or entry.startswith("-"):
            break
        ids.append(entry)
    return ids


def detect_gpu_count(root: str = "") -> int:
    """How many GPUs CUDA would offer this process."""
    # In a container, the driver lists all of the machine's GPUs but only ours have a device file.
    # A machine can have spare files, and a sandbox may hide the driver's list.
    names = list_folder(f"{root}/dev")
    count = sum(name.startswith("nvidia") and name[6:].isdecimal() for name in names)
    if listed := list_folder(f"{root}/proc/driver/nvidia/gpus"):
        count = min(count, len(listed))

    ids = visible_gpu_ids()
    if ids is None or not count:
        return count
    usable = set()
    for entry in ids:
        if not (int(entry) < count if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))):
            break
        usable.add(entry)
    slices = sum(entry.startswith("MIG-") for entry in usable)  # One GPU can hold several.
    return min(len(usable), count + slices)
