"""Whole records of the protocol, for tests that make the parts of a daemon themselves."""

from raylite._protocol.constraints import NODE_ID_LABEL


def node_facts(node_id, role, resources, labels=None):
    return {
        "node_id": node_id,
        "role": role,
        "name": role,
        "hostname": "machine",
        "ip": "192.0.2.1",
        "port": 6379,
        "labels": {**(labels or {}), NODE_ID_LABEL: node_id},
        "resources": resources,
        "started_at": 0.0,
    }


def job_settings(job_id, node_key):
    return {
        "job_id": job_id,
        "node": node_key,
        "namespace": "",
        "env_vars": {},
        "folder": "/",
        "log_to_driver": False,
        "stall_timeout": None,
        "is_onlooker": False,
    }


def group_spec(bundles, **given):
    usual = {"strategy": "PACK", "name": "", "namespace": "", "is_detached": False}
    return {"bundles": bundles, "selectors": [()] * len(bundles), **usual, **given}


def description(given):
    """Add the keys that only a worker reads."""
    common = {"retry_exceptions": False}
    if given["kind"] == "method":
        return {**common, "method": "call", **given}
    code = {"digest": b"", "function_name": "", "sys_path": [], "may_be_captured": False}
    return {**common, **code, "is_async": False, **given}
