"""What Slurm has told this task about its job step, and the options of the node to start.

A machine gets one node, from its first task, with the CPUs of all its tasks. But where GPUs are
bound to tasks, no task can reach another's GPUs, so each starts a node of its own.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raylite._base import cgroups
from raylite._base.gpus import visible_gpu_ids
from raylite._base.memory import STORE_SHARE, MemoryGauge
from raylite._client.init_options import MIN_OBJECT_STORE_BYTES

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Such as a batch script, or the shell of salloc.
_GPU_BINDINGS = "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"
_TRES_BINDINGS = "SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"
_SCONTROL_S = 20.0


class Step:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        number = self._number("SLURM_STEP_ID")
        if number is None or not 0 <= number < _FIRST_SPECIAL_STEP:
            raise ValueError(
                "This command must be started by srun, even in a batch script or under salloc: "
                "srun raylite slurm -- python train.py"
            )
        self.id = f"{self._number('SLURM_JOB_ID')}.{number}"
        # Ids come round again, and several Slurms may share a home folder.
        self.name = f"{self.id}-{self._number('SLURM_SRUN_COMM_PORT') or 0}"
        self.rank = self._number("SLURM_PROCID") or 0
        self.rank_count = self._number("SLURM_STEP_NUM_TASKS") or 1
        self.machine = variables.get("SLURMD_NODENAME") or os.uname().nodename
        self.is_first_here = not self._number("SLURM_LOCALID")
        self._tasks_here = variables.get("SLURM_GTIDS", "").count(",") + 1
        self.has_one_machine = self._tasks_here == self.rank_count
        self._sharers = self._tasks_here if self._binds_gpus() else 1  # Nodes on this machine.
        self.has_node = self.is_first_here or self._sharers > 1 or not self.rank
        self.totals: list[int] | None = None  # CPUs, MiB and machines, from `ask_for_totals`.

    def ask_for_totals(self) -> None:
        """Ask scontrol for the step's memory, which no variable holds. Only rank 0 asks."""
        command = "scontrol", "show", "step", self.id
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, input=b"", capture_output=True, timeout=_SCONTROL_S)
            pattern = rb"\bTRES=cpu=(\d+),mem=([\d.]+)([MGTP]),node=(\d+)"
            if match := re.search(pattern, done.stdout):
                mib = float(match[2]) * 1024 ** b"MGTP".index(match[3])
                self.totals = [max(int(match[1]), 1), int(mib), max(int(match[4]), 1)]

    def take_all_cpus(self) -> None:
        """Undo this task's binding to its own CPUs, if its node uses other tasks' CPUs too."""
        is_masked = self._variables.get("SLURM_CPU_BIND_TYPE", "").startswith("mask_cpu")
        if is_masked and self._tasks_here > self._sharers:
            cpus = set(os.sched_getaffinity(0))
            with suppress(ValueError, OSError):
                for text in self._variables.get("SLURM_CPU_BIND_LIST", "").split(","):
                    mask = int(text, 16)
                    cpus.update(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)
                os.sched_setaffinity(0, cpus)

    def node_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of `init` that were given, with the step's limits for the others."""
        cpus = max((self._number("SLURM_CPUS_ON_NODE") or 1) // self._sharers, 1)
        visible = visible_gpu_ids()
        gpus = (self._number("SLURM_GPUS_ON_NODE") or 0) // self._sharers
        gpus = gpus if visible is None else len(visible)
        options = {
            "num_cpus": min(cpus, cgroups.default_cpu_count()),
            "num_gpus": gpus,
            "_node_name": self.machine,
            **{name: value for name, value in given.items() if value is not None},
        }
        memory = self._memory_bytes(cpus, gpus)
        share = max(int(memory * STORE_SHARE), MIN_OBJECT_STORE_BYTES)
        store = options.setdefault("object_store_memory", share)
        if store > memory:
            raise ValueError(
                f"--object-store-memory is {store} bytes, and this node has only {memory}. Lower "
                "it, or ask Slurm for more with --mem."
            )
        return {**options, "_memory": memory - store}

    def _memory_bytes(self, cpus: int, gpus: int) -> int:
        per_node, per_cpu, per_gpu = (
            self._number(f"SLURM_MEM_PER_{unit}") or 0 for unit in ("NODE", "CPU", "GPU")
        )
        limits_mib = [per_node // self._sharers, per_cpu * cpus, per_gpu * gpus]  # 0 is no limit.
        if self.totals is not None:
            all_cpus, all_mib, machines = self.totals
            if all_mib not in (per_node * machines, per_cpu * all_cpus):
                # The total may be per machine or per CPU, so take the smaller share.
                limits_mib = [all_mib // machines // self._sharers, all_mib * cpus // all_cpus]
        free = MemoryGauge().available_bytes() // self._sharers
        return min([free, *(mib << 20 for mib in limits_mib if mib)])

    def _binds_gpus(self) -> bool:
        texts = [self._variables.get(name, "") for name in _GPU_BINDINGS]
        texts += [
            text for name in _TRES_BINDINGS if "gpu" in (text := self._variables.get(name, ""))
        ]
        return any(texts) and not any(re.search(r"\bnone\b", text) for text in texts)

    def _number(self, name: str) -> int | None:
        text = self._variables.get(name)
        try:
            return int(text) if text else None
        except ValueError:
            raise ValueError(f"{name} is {text!r}, not a number. Leave it to Slurm.") from None
