"""Checks the options of tasks, actors and methods, and works out the resources they ask for.

Every option that Ray knows has a rule here: it is honoured, or refused with a remedy, or, if
harmless, ignored with one warning. A rule is a function of the option's name and value.
"""

from __future__ import annotations

from raylite._base.validators import (
    OptionTypeError,
    flag,
    gpus,
    ignored,
    nonempty_text,
    optional,
    quantity,
    refused,
    require,
    show,
    suggest,
    text,
)
from raylite._client.environment import check_env_vars, is_plain_env

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from raylite._base.validators import Rule

ACCELERATOR_SHARE = 0.001
MAX_COUNT = 2**63 - 1
MAX_RETURNS = 1 << 26  # A task's results come back in one frame, with 32 bytes or more for each.
MAX_TIMEOUT_S = 1e9
MAX_PRIORITY = 1000  # Each level in use is a queue, and the scheduler looks at every queue.

_OPTION_FOR_RESOURCE = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def _resources(name: str, value: Any) -> None:
    require(name, value, (dict,), "a dict from resource names to quantities")
    for resource, amount in value.items():
        nonempty_text(f"A name in {name}", resource)
        if resource in _OPTION_FOR_RESOURCE:
            remedy = f"Pass {_OPTION_FOR_RESOURCE[resource]}={show(amount)} instead."
            raise ValueError(f"{name} cannot contain {resource!r}. {remedy}")
        if resource in ("object_store_memory", "bundle"):
            raise ValueError(f"{name} cannot contain {resource!r}, a reserved name. Remove it.")
        quantity(f"{name}[{resource!r}]", amount)


def _count(name: str, value: Any) -> None:
    require(name, value, (int,), "an integer")
    if not 0 <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be 0 or a positive 64-bit integer, not {show(value)}.")


def _limit(name: str, value: Any) -> None:
    require(name, value, (int,), "an integer")
    if not -1 <= value <= MAX_COUNT:
        raise ValueError(
            f"{name} must be 0, a positive 64-bit integer, or -1 for no limit, not {show(value)}."
        )


def _num_returns(name: str, value: Any) -> None:
    if not (isinstance(value, str) and value in ("streaming", "dynamic")):
        require(name, value, (int,), "an integer, 'streaming' or 'dynamic'")
        _count(name, value)
        if value > MAX_RETURNS:
            raise ValueError(
                f"{name} can be at most {MAX_RETURNS}, not {value}. Return a list as one value, or "
                "yield the values from a generator."
            )


def _backpressure(name: str, value: Any) -> None:
    _limit(name, value)
    if value == 0:
        raise ValueError(f"{name} cannot be 0. Give 1 or more, or -1 for no limit.")


def _timeout(name: str, value: Any) -> None:
    require(name, value, (int, float), "a number of seconds")
    if not 0 < value <= MAX_TIMEOUT_S:
        raise ValueError(
            f"{name} must be above 0 and at most {MAX_TIMEOUT_S:g} seconds, not {show(value)}. "
            "For no limit, give None."
        )


def _priority(name: str, value: Any) -> None:
    require(name, value, (int,), "an integer")
    if abs(value) > MAX_PRIORITY:
        raise ValueError(
            f"{name} must be from {-MAX_PRIORITY} to {MAX_PRIORITY}, not {show(value)}. Group "
            "the work into fewer levels."
        )


def _concurrency_groups(name: str, value: Any) -> None:
    if value != []:
        require(name, value, (dict,), "a dict such as {'io': 2}")
    for group in value:
        nonempty_text(f"A name in {name}", group)
        _count(f"{name}[{group!r}]", value[group])
        if not value[group]:
            raise ValueError(f"{name}[{group!r}] must be 1 or more, or its calls would never run.")


def _retry_exceptions(name: str, value: Any) -> None:
    require(name, value, (bool, list, tuple), "True, False or a list of exception classes")
    for item in () if isinstance(value, bool) else value:
        if not (isinstance(item, type) and issubclass(item, Exception)):
            raise ValueError(f"{name} may list only subclasses of Exception, not {show(item)}.")


def _lifetime(name: str, value: Any) -> None:
    text(name, value)
    if value not in ("detached", "non_detached"):
        raise ValueError(f"{name} must be 'detached', 'non_detached' or None, not {show(value)}.")


def _scheduling_strategy(name: str, value: Any) -> None:
    from raylite._client.constraints import Strategy

    expected = "'DEFAULT', 'SPREAD' or a strategy from raylite.util.scheduling_strategies"
    require(name, value, (str, Strategy), expected)
    if isinstance(value, str) and value not in ("DEFAULT", "SPREAD"):
        raise ValueError(f"{name} must be {expected}, not {show(value)}.")


def _label_selector(name: str, value: Any) -> None:
    from raylite._client.constraints import parse_selector

    parse_selector(name, value)


def _placement_group(name: str, value: Any) -> None:
    from raylite._client.constraints import Group

    require(name, value, (str, Group), "a PlacementGroup or None")
    if isinstance(value, str) and value != "default":
        raise ValueError(
            f"{name} must be a PlacementGroup or None, not {show(value)}. To find a group by its "
            "name, use get_placement_group()."
        )


def _bundle_index(name: str, value: Any) -> None:
    require(name, value, (int,), "an integer")
    if value < -1:
        raise ValueError(f"{name} must be 0 or more, or -1 for any bundle, not {show(value)}.")


def check_runtime_env(name: str, value: Any) -> None:
    if value is None:
        return
    require(name, value, (dict,), "a dict such as {'env_vars': {'NAME': 'value'}}")
    if is_plain_env(value):
        check_env_vars(value.get("env_vars"))
    else:
        from raylite._client.runtime_env.fields import normalize

        normalize(value)


_ONE_PER_YIELD = "Yield the values one at a time."
_NO_TRANSPORT = "Leave it out: tensors travel through the object store."

_SHARED_RULES: dict[str, Rule] = {
    "enable_task_events": ignored("it records every task; RAYLITE_TASK_HISTORY=0 stops that", True),
    "_labels": ignored("its dashboard shows no labels of tasks or actors", {}),
}
_PLACEMENT_RULES: dict[str, Rule] = {
    **_SHARED_RULES,
    "num_cpus": optional(quantity),
    "num_gpus": optional(gpus),
    "memory": optional(quantity),
    "resources": optional(_resources),
    "accelerator_type": optional(text),
    "priority": optional(_priority),
    "runtime_env": check_runtime_env,
    "scheduling_strategy": optional(_scheduling_strategy),
    "label_selector": optional(_label_selector),
    "fallback_strategy": refused("Use NodeLabelSchedulingStrategy(hard, soft=...).", []),
    "object_store_memory": refused("Size the store with init(object_store_memory=...)."),
    "placement_group": optional(_placement_group),
    "placement_group_bundle_index": optional(_bundle_index),
    "placement_group_capture_child_tasks": optional(flag),
    "_metadata": ignored("nothing reads it", {}),
}
_TASK_RULES: dict[str, Rule] = {
    **_PLACEMENT_RULES,
    "name": optional(text),
    "num_returns": optional(_num_returns),
    "max_retries": optional(_limit),
    "retry_exceptions": _retry_exceptions,
    "max_calls": optional(_count),
    "timeout": optional(_timeout),
    "_generator_backpressure_num_objects": optional(_backpressure),
    "_num_objects_per_yield": refused(_ONE_PER_YIELD, 1),
}
_ACTOR_RULES: dict[str, Rule] = {
    **_PLACEMENT_RULES,
    "name": optional(nonempty_text),
    "namespace": optional(nonempty_text),
    "lifetime": optional(_lifetime),
    "get_if_exists": flag,
    "max_restarts": optional(_limit),
    "max_task_retries": optional(_limit),
    "max_concurrency": optional(_count),
    "allow_out_of_order_execution": optional(flag),
    "lends_cpus": optional(flag),
    "lends_idle_cpus": optional(flag),
    "reports_stall": optional(flag),
    "concurrency_groups": optional(_concurrency_groups),
    "max_pending_calls": optional(_limit),
    "enable_tensor_transport": refused(_NO_TRANSPORT, False),
    "_actor_generator_backpressure_num_objects": refused(
        "Give each method its own _generator_backpressure_num_objects.", -1
    ),
}
_METHOD_RULES: dict[str, Rule] = {
    **_SHARED_RULES,
    "name": optional(text),
    "num_returns": optional(_num_returns),
    "max_task_retries": optional(_limit),
    "retry_exceptions": optional(_retry_exceptions),
    "concurrency_group": optional(text),
    "tensor_transport": refused(_NO_TRANSPORT),
    "_generator_backpressure_num_objects": optional(_backpressure),
    "_num_objects_per_yield": refused(_ONE_PER_YIELD, 1),
}
_RULES = {"tasks": _TASK_RULES, "actors": _ACTOR_RULES, "actor methods": _METHOD_RULES}


def options_signature(first: str, *kinds: str, without: str = "") -> str:
    """Return, as text, the signature of a function that takes the options that are honoured."""
    defaults = {
        name: False if rule in (flag, _retry_exceptions) else None
        for kind in kinds
        for name, rule in _RULES[kind].items()
        if name != without and not rule.__qualname__.startswith(("ignored.", "refused."))
    }
    named = ", ".join(f"{name}={default}" for name, default in defaults.items())
    return f"({first}, /, *, {named}, **other_options)"


def _check(options: dict[str, Any], kind: str, unknown_error: type[Exception]) -> None:
    rules = _RULES[kind]
    for name, value in options.items():
        if name not in rules:
            owners = " and ".join(other for other in _RULES if name in _RULES[other])
            hint = f"It applies to {owners}. " if owners else ""
            raise unknown_error(
                f"{name!r} is not an option of {kind}. {hint}{suggest(name, rules)}"
            )
        rules[name](name, value)


def check_task_options(options: dict[str, Any]) -> None:
    """Check the options of a remote function."""
    _check(options, "tasks", ValueError)


def check_actor_options(options: dict[str, Any]) -> None:
    """Check an actor's options. Some depend on others, so pass the class's own merged in."""
    _check(options, "actors", ValueError)
    if options.get("get_if_exists") and not options.get("name"):
        raise ValueError("get_if_exists=True needs a name to look for. Pass name=... as well.")
    concurrency = options.get("max_concurrency") or 1
    if concurrency > 1 and options.get("allow_out_of_order_execution") is False:
        raise ValueError(
            f"An actor with max_concurrency={concurrency} cannot keep its calls in order. "
            "Leave out allow_out_of_order_execution=False, or set max_concurrency=1."
        )


def check_method_options(options: dict[str, Any]) -> None:
    """Check the options of `@method(...)` or `handle.method.options(...)`."""
    # For an unknown name, Ray raises AssertionError in the first and TypeError in the second.
    _check(options, "actor methods", OptionTypeError)


def _demand(options: dict[str, Any], default_cpus: float) -> dict[str, float]:
    cpus = options.get("num_cpus")
    demand = {
        "CPU": default_cpus if cpus is None else cpus,
        "GPU": options.get("num_gpus"),
        "memory": int(options.get("memory") or 0),
        **(options.get("resources") or {}),
    }
    if accelerator := options.get("accelerator_type"):
        demand[f"accelerator_type:{accelerator}"] = ACCELERATOR_SHARE
    return {name: float(amount) for name, amount in demand.items() if amount}


def task_resources(options: dict[str, Any]) -> dict[str, float]:
    """Return what a task with these checked options holds while it runs."""
    return _demand(options, 1)


def actor_resources(options: dict[str, Any]) -> dict[str, float]:
    """Return what an actor with these checked options holds for life.

    As in Ray, that is no CPU by default, but one once any resource other than memory is named,
    even with a quantity of zero.
    """
    names_resource = (
        options.get("num_gpus") is not None
        or options.get("resources")
        or options.get("accelerator_type")
    )
    return _demand(options, 1 if names_resource else 0)
