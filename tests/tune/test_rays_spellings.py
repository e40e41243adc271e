"""Under `raylite run`, Tune has the names that it has had in Ray."""


def test_a_program_written_for_ray_air_and_ray_train(start_python, tmp_path):
    script = tmp_path / "search.py"
    script.write_text("""if True:
        import os
        from ray import air, train, tune
        from ray.air import session
        from ray.air.config import CheckpointConfig, RunConfig
        from ray.tune.execution.placement_groups import PlacementGroupFactory
        from ray.tune.experiment.trial import Trial
        from ray.tune.schedulers.async_hyperband import ASHAScheduler
        from ray.tune.suggest import ConcurrencyLimiter

        def objective(config):
            os.mkdir("state")
            assert session.get_trial_id() == train.get_context().get_trial_id() is not None
            session.report({"loss": 9})
            train.report({"loss": config["x"]}, checkpoint=train.Checkpoint.from_directory("state"))

        results = tune.Tuner(
            tune.with_resources(objective, PlacementGroupFactory([{"CPU": 1}])),
            param_space={"x": tune.grid_search([2, 1])},
            tune_config=tune.TuneConfig("min", "loss", scheduler=ASHAScheduler()),
            run_config=RunConfig(verbose=0, checkpoint_config=CheckpointConfig(1)),
        ).fit()
        best = results.get_best_result()
        print(best.config, type(best) is air.Result, type(best.checkpoint) is air.Checkpoint)
    """)
    assert start_python("-m", "raylite", "run", script).finish().stdout == "{'x': 1} True True\n"
