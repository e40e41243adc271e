"""Hyperparameter search, with the interface of Ray Tune.

Every trial's process imports this package, so each name is loaded only when it is first used.
"""

import typing as _typing

_NAMES_BY_MODULE = {
    ".._training.checkpoint": "Checkpoint",
    ".._training.config": "CheckpointConfig FailureConfig RunConfig SyncConfig",
    "._config": "ResumeConfig TuneConfig",
    "._run": "run run_experiments",
    "._session": "TuneContext get_checkpoint get_context report",
    "._wrappers": "with_parameters with_resources",
    ".analysis": "ExperimentAnalysis",
    ".callback": "Callback",
    ".error": "TuneError",
    ".experiment": "Experiment",
    ".progress_reporter": "CLIReporter JupyterNotebookReporter ProgressReporter",
    ".registry": "register_env register_trainable",
    ".resources": "PlacementGroupFactory",
    ".result_grid": "Result ResultGrid",
    ".schedulers": "create_scheduler",
    ".search": "create_searcher",
    ".search.sample": "choice grid_search lograndint loguniform qlograndint qloguniform qrandint "
    "qrandn quniform randint randn sample_from uniform",
    ".stopper": "Stopper",
    ".trainable": "Trainable",
    ".tuner": "Tuner",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_MODULES = {name[1:] for name in _NAMES_BY_MODULE if name[1:].isidentifier() and name[1] != "_"}
_MODULES |= {"integration", "logger", "result", "trial", "utils"}

if _typing.TYPE_CHECKING:
    from raylite._training.checkpoint import Checkpoint as Checkpoint
    from raylite._training.config import CheckpointConfig as CheckpointConfig
    from raylite._training.config import FailureConfig as FailureConfig
    from raylite._training.config import RunConfig as RunConfig
    from raylite._training.config import SyncConfig as SyncConfig
    from raylite.tune import analysis as analysis
    from raylite.tune import callback as callback
    from raylite.tune import error as error
    from raylite.tune import experiment as experiment
    from raylite.tune import logger as logger
    from raylite.tune import progress_reporter as progress_reporter
    from raylite.tune import registry as registry
    from raylite.tune import resources as resources
    from raylite.tune import result as result
    from raylite.tune import result_grid as result_grid
    from raylite.tune import schedulers as schedulers
    from raylite.tune import search as search
    from raylite.tune import stopper as stopper
    from raylite.tune import trainable as trainable
    from raylite.tune import trial as trial
    from raylite.tune import tuner as tuner
    from raylite.tune import utils as utils
    from raylite.tune._config import ResumeConfig as ResumeConfig
    from raylite.tune._config import TuneConfig as TuneConfig
    from raylite.tune._run import run as run
    from raylite.tune._run import run_experiments as run_experiments
    from raylite.tune._session import TuneContext as TuneContext
    from raylite.tune._session import get_checkpoint as get_checkpoint
    from raylite.tune._session import get_context as get_context
    from raylite.tune._session import report as report
    from raylite.tune._wrappers import with_parameters as with_parameters
    from raylite.tune._wrappers import with_resources as with_resources
    from raylite.tune.analysis import ExperimentAnalysis as ExperimentAnalysis
    from raylite.tune.callback import Callback as Callback
    from raylite.tune.error import TuneError as TuneError
    from raylite.tune.experiment import Experiment as Experiment
    from raylite.tune.progress_reporter import CLIReporter as CLIReporter
    from raylite.tune.progress_reporter import JupyterNotebookReporter as JupyterNotebookReporter
    from raylite.tune.progress_reporter import ProgressReporter as ProgressReporter
    from raylite.tune.registry import register_env as register_env
    from raylite.tune.registry import register_trainable as register_trainable
    from raylite.tune.resources import PlacementGroupFactory as PlacementGroupFactory
    from raylite.tune.result_grid import Result as Result
    from raylite.tune.result_grid import ResultGrid as ResultGrid
    from raylite.tune.schedulers import create_scheduler as create_scheduler
    from raylite.tune.search import create_searcher as create_searcher
    from raylite.tune.search.sample import choice as choice
    from raylite.tune.search.sample import grid_search as grid_search
    from raylite.tune.search.sample import lograndint as lograndint
    from raylite.tune.search.sample import loguniform as loguniform
    from raylite.tune.search.sample import qlograndint as qlograndint
    from raylite.tune.search.sample import qloguniform as qloguniform
    from raylite.tune.search.sample import qrandint as qrandint
    from raylite.tune.search.sample import qrandn as qrandn
    from raylite.tune.search.sample import quniform as quniform
    from raylite.tune.search.sample import randint as randint
    from raylite.tune.search.sample import randn as randn
    from raylite.tune.search.sample import sample_from as sample_from
    from raylite.tune.search.sample import uniform as uniform
    from raylite.tune.stopper import Stopper as Stopper
    from raylite.tune.trainable import Trainable as Trainable
    from raylite.tune.tuner import Tuner as Tuner
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name):
        from importlib import import_module

        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_MODULE_OF[name], __name__), name)
        return value

    def __dir__():
        return sorted({*globals(), *_MODULE_OF, *_MODULES})
