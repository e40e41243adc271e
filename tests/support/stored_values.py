"""Values that a stored pickle may hold, built alike by the first release and by this tree."""

import dataclasses
import io
import pickle

import raylite
from raylite import exceptions, tune
from raylite.rllib.algorithms.ppo import PPOConfig
from raylite.rllib.env import EnvContext
from raylite.runtime_env import RuntimeEnv
from raylite.tune import logger, schedulers, search, stopper
from raylite.tune.search.bohb import TuneBOHB
from raylite.tune.search.optuna import OptunaSearch
from raylite.tune.trial import Resources, Trial
from raylite.util import metrics
from raylite.util import scheduling_strategies as strategies
from raylite.util.placement_group import PlacementGroup


def examples():
    trial = Trial("train")
    return [
        raylite.remote(dataclasses.replace).options(num_cpus=2),
        RuntimeEnv(env_vars={"NAME": "value"}),
        exceptions.ActorDiedError(),
        exceptions.TaskCancelledError(),
        metrics.Counter("count"),
        metrics.Histogram("sizes", boundaries=[1]),
        strategies.NodeAffinitySchedulingStrategy("ab" * 28, soft=True),
        strategies.NodeLabelSchedulingStrategy({"zone": strategies.In("a")}),
        PlacementGroup.empty(),
        tune.Checkpoint("/checkpoint"),
        tune.RunConfig(sync_config=tune.SyncConfig(), progress_reporter=tune.CLIReporter()),
        tune.ResumeConfig(),
        tune.TuneConfig(),
        tune.PlacementGroupFactory([{"CPU": 1}]),
        tune.ResultGrid(tune.ExperimentAnalysis("/experiment", trials=[trial])),
        tune.Trainable(),
        tune.get_context(),
        [tune.choice([1]), tune.uniform(0, 1), tune.randint(0, 2), tune.sample_from(len)],
        Resources(),
        logger.CSVLoggerCallback(),
        schedulers.ASHAScheduler(),
        schedulers.HyperBandScheduler(),
        schedulers.MedianStoppingRule(),
        schedulers.PopulationBasedTraining(hyperparam_mutations={"rate": [1, 2]}),
        schedulers.ResourceChangingScheduler(),
        search.BasicVariantGenerator(),
        search.ConcurrencyLimiter(search.Repeater(OptunaSearch()), 2),
        TuneBOHB(),
        stopper.CombinedStopper({"loss": 1}, stopper.MaximumIterationStopper(1)),
        stopper.ExperimentPlateauStopper("loss"),
        stopper.TimeoutStopper(1),
        stopper.TrialPlateauStopper("loss"),
        EnvContext({}),
        PPOConfig(),
    ]


def fields_of(cls):
    """Return the attributes that a named tuple or a dataclass declares."""
    return {*getattr(cls, "_fields", ()), *getattr(cls, "__dataclass_fields__", ())}


def attributes_in(value):
    """Return the attributes that a pickle of `value` stores, for each of raylite's classes."""
    found = {}

    class Recorder(pickle.Pickler):
        def reducer_override(self, item):
            if type(item).__module__.startswith("raylite") and not isinstance(item, type):
                state = [*item.__reduce_ex__(5), None][2]
                found.setdefault(type(item), set()).update(state if type(state) is dict else ())
            return NotImplemented

    Recorder(io.BytesIO(), 5).dump(value)
    return found
