"""The test suites in Fugue's wheel, on its Ray engine. ci/libraries/data gives this to pytest."""

import fugue.test
import pytest
import ray
from fugue_ray import RayDataFrame
from fugue_test.builtin_suite import BuiltInTests
from fugue_test.dataframe_suite import DataFrameTests
from fugue_test.execution_suite import ExecutionEngineTests

on_ray = fugue.test.fugue_test_suite("ray", mark_test=True)


@pytest.fixture(scope="session", autouse=True)
def record_engine(record_testsuite_property):
    record_testsuite_property("engine", ray.ObjectRef.__module__.partition(".")[0])


@on_ray
class TestFrames(DataFrameTests.Tests):
    def df(self, data=None, schema=None):
        return RayDataFrame(data, schema)


@on_ray
class TestDatasets(DataFrameTests.NativeTests):
    def df(self, data=None, schema=None):
        return RayDataFrame(data, schema).native

    def to_native_df(self, pdf):
        return RayDataFrame(pdf).native


@on_ray
class TestExecution(ExecutionEngineTests.Tests):
    pass


@on_ray
class TestBuiltIns(BuiltInTests.Tests):
    pass
