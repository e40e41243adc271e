"""What a head and Tune store now names no private module, so no later move can break it."""

import base64
import json
import re

import numpy as np

import raylite
from raylite import get, tune
from raylite.job_submission import JobSubmissionClient
from raylite.util import metrics
from support import wait_until
from support.tuning import Climber, tuner


def private_modules_in(data):
    return set(re.findall(rb"raylite(?:\.\w+)*\._\w+", data))


def test_the_journal_names_no_private_module(cluster, tmp_path):
    cluster.add_node(state_dir=str(tmp_path))
    cluster.connect(namespace="tests")

    @raylite.remote
    class Keeper:
        def __init__(self, *values):
            self.values = values

        def first(self, default: raylite.ObjectRef = None):
            return get(raylite.put(self.values[0]))

    arguments = [
        tune.Checkpoint("/checkpoint"),
        {np.random.default_rng(0): np.arange(3)},
        metrics.Counter("count"),
        raylite.init,
    ]
    keeper = Keeper.options(name="kept", lifetime="detached", max_restarts=1).remote(*arguments)
    assert get(keeper.first.remote()) == arguments[0]
    with JobSubmissionClient(cluster.address) as client:
        job = client.submit_job(entrypoint="sleep 600")
        wait_until(lambda: client.get_job_status(job) == "RUNNING")
        journal = (tmp_path / "journal.aof").read_bytes()  # A job's end purges its supervisor.
        client.stop_job(job)
        wait_until(lambda: client.get_job_status(job) == "STOPPED")
    assert b"raylite.tune:Checkpoint" in journal and b"JobSupervisor" in journal
    assert not private_modules_in(journal)
    raylite.kill(keeper)


def test_an_experiments_folder_names_no_private_module(cluster, tmp_path):
    cluster.add_node()
    cluster.connect()

    class Remembering(tune.Callback):
        latest = None

        def on_checkpoint(self, trial, **info):
            self.latest = trial

        def get_state(self):
            return {"latest": self.latest}

    class Suggesting(tune.search.Searcher):
        rates = iter([1, "text"])

        def suggest(self, trial_id):
            self.start = tune.Checkpoint("/checkpoint")
            return {"rate": next(self.rates), "start": self.start}

    results = tuner(
        Climber,
        {"report": tune.report},
        search_alg=Suggesting(),
        scheduler=tune.schedulers.ASHAScheduler(),
        metric="score",
        mode="max",
        num_samples=2,
        stop={"training_iteration": 2},
        callbacks=[Remembering()],
        storage_path=tmp_path,
        name="it",
    ).fit()
    assert results.num_errors == 1
    folder = tmp_path / "it"
    pickles = {path.name: path.read_bytes() for path in folder.glob("*.pkl")}
    assert pickles.keys() == {"settings.pkl", "callbacks.pkl", "searcher-2.pkl"}
    lines = (folder / "journal.jsonl").read_text().splitlines()[1:]
    events = [event for line in lines for event in json.loads(line) if "pickle" in event]
    assert {event["event"] for event in events} == {"trial", "status"}
    for data in [*pickles.values(), *(base64.b64decode(event["pickle"]) for event in events)]:
        assert not private_modules_in(data)
