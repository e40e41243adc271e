"""Pickles in version 1 of the stored formats still load, and new ones name no private module.

If a test here fails after a move or a rename, update the tables in stable_names.py.
"""

import json
import pickle
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

import raylite
from raylite._core.serialization import numpy_versions
from raylite.util import pickling
from support.stored_values import attributes_in, examples, fields_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pickled-names-v1.jsonl"
ROWS = [json.loads(line) for line in FIXTURE.read_text().splitlines()]
MODULES = [row["module"] for row in ROWS if "module" in row]
NAMES = [row for row in ROWS if "name" in row]

both_loaders = pytest.mark.parametrize("loads", [numpy_versions.loads, pickling.loads])


def pickle_of(name):
    return b"\x80\x04c%s\n." % name.replace(":", "\n").encode()


def subimport_of(module):
    return b"ccloudpickle.cloudpickle\nsubimport\n(V%s\ntR." % module.encode()


@both_loaders
def test_every_name_of_version_1_resolves(loads):
    for row in NAMES:
        found = loads(pickle_of(row["name"]))
        if row["public"] is None:
            assert callable(found), row["name"]
        else:
            # In version 1, Ray's names for Train were other spellings of Tune's.
            public = re.sub(r".*\._ray\.(train|air\.session):", "raylite.tune:", row["public"])
            assert found is pkgutil.resolve_name(public), row["name"]


def test_classes_need_no_attribute_that_version_1_did_not_store():
    stored_now = attributes_in(examples())
    for row in NAMES:
        found = pickling.loads(pickle_of(row["name"]))
        needed = {*stored_now.get(found, ()), *fields_of(found)}
        # An attribute with a default in its class can be missing from an instance.
        lacking = {name for name in needed if name not in row["attributes"]}
        if "rllib" in row["name"] and "model" in row["attributes"]:
            stored, old = (
                found.__new__(found),
                {key: vars(found())[key] for key in row["attributes"]},
            )
            stored.__setstate__({**old, "model": {"fcnet_hiddens": [8]}})
            assert stored.to_dict() == found().training(model={"fcnet_hiddens": [8]}).to_dict()
            continue
        is_tuple = hasattr(found, "_fields")
        defaults = found._field_defaults if is_tuple else dir(found)
        assert lacking <= set(defaults), row["name"]
        assert not is_tuple or needed >= set(row["attributes"]), row["name"]


@both_loaders
def test_a_function_may_bring_along_any_private_module_that_is_gone(loads):
    root = Path(raylite.__file__).parents[1]
    paths = {name: root.joinpath(*name.split(".")) for name in MODULES}
    gone = [name for name, path in paths.items() if not any(path.parent.glob(f"{path.name}.*"))]
    gone = [name for name in gone if not paths[name].is_dir()]
    assert "raylite._futures" in gone
    for name in gone:
        assert isinstance(loads(subimport_of(name)), ModuleType), name


@both_loaders
@pytest.mark.parametrize(
    ("data", "error"),
    [
        (pickle_of("raylite._api:never_existed"), AttributeError),
        (pickle_of("raylite._node.daemon:Node"), ModuleNotFoundError),
        (pickle_of("not_installed:thing"), ModuleNotFoundError),
        (subimport_of("raylite.never_existed"), ModuleNotFoundError),
        (subimport_of("not_installed._private"), ModuleNotFoundError),
    ],
)
def test_any_other_missing_name_is_an_error(loads, data, error):
    with pytest.raises(error):
        loads(data)


def test_a_pickle_that_fails_for_another_reason_is_loaded_only_once(capsys):
    class Noisy:
        def __reduce__(self):
            return print, ("loaded",)

    class Missing:
        def __reduce__(self):
            return __import__, ("not_installed",)

    with pytest.raises(ModuleNotFoundError):
        numpy_versions.loads(pickling.dumps([raylite.get, Noisy(), Missing()]))
    assert capsys.readouterr().out == "loaded\n"


def test_new_pickles_name_no_private_module_and_need_no_special_reader():
    for row in NAMES:
        found = pickling.loads(pickle_of(row["name"]))
        data = pickling.dumps(found)
        assert "._" not in found.__module__ or found.__module__.encode() not in data, row["name"]
        assert pickle.loads(data) is found, row["name"]
