"""RLlib's settings that raylite does not have. A value is checked, and then dropped.

One that could change what is learned is refused, unless it asks for what raylite does anyway. Any
other is ignored, with a warning. An algorithm that has a setting of the same name overrides it.
"""

from __future__ import annotations

from typing import Any

from raylite._base.validators import flag, ignored, refused
from raylite.rllib._rules import Implied, Rule, one_of


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _fake_gpus(name: str, value: Any) -> Implied:
    flag(name, value)
    return Implied({"num_gpus": 0} if value else {})


def _gpu(name: str, value: Any) -> Implied:
    flag(name, value)
    return Implied({"num_gpus": int(value)})


def _preprocessor(name: str, value: Any) -> Implied:
    one_of("deepmind", "rllib")(name, value)
    return Implied({"model": {"framestack": False}} if value == "rllib" else {})


_REMOVE = "Remove it."
_NO_CONNECTORS = "Change observations, actions and rewards with a gymnasium wrapper."
_ONE_LEARNER = "There is one learner, in the algorithm's own process."
_NO_RECURRENCE = "Use use_lstm with PPO, or stack recent observations with a wrapper."

_HARMLESS: dict[str, Rule] = {
    "framework": ignored("it uses NumPy, or PyTorch where the model needs it", "torch"),
    **_each(
        ignored("it does not compile or trace models", False),
        """eager_tracing eager_max_retraces enable_tf1_exec_eagerly tf_session_args
        local_tf_session_args torch_compile_learner torch_compile_learner_what_to_compile
        torch_compile_learner_dynamo_backend torch_compile_learner_dynamo_mode torch_compile_worker
        torch_compile_worker_dynamo_backend torch_compile_worker_dynamo_mode torch_ddp_kwargs
        _tf_policy_handles_more_than_one_loss _torch_grad_scaler_class""",
    ),
    **_each(
        ignored("it has one API stack", True, False),
        """enable_rl_module_and_learner enable_env_runner_and_connector_v2 enable_connectors
        _enable_new_api_stack _enable_rl_module_api _enable_learner_api _disable_preprocessor_api
        _disable_action_flattening _disable_execution_plan_api simple_optimizer _validate_config
        _disable_initialize_loss_from_dummy_batch auto_wrap_old_gym_envs episodes_to_numpy
        disable_env_checking""",
    ),
    "log_level": ignored("it has no log; use verbose in Tune", "WARN", "ERROR"),
    **_each(
        ignored("results do not have these figures", False),
        """log_gradients log_sys_usage keep_per_episode_custom_metrics sampler_perf_stats_ema_coef
        always_attach_evaluation_results monitor""",
    ),
    "render_env": ignored("set render_mode in env_config instead", False),
    **_each(
        ignored("the learner evaluates, between iterations", 0, False),
        """evaluation_num_env_runners evaluation_parallel_to_training enable_async_evaluation
        evaluation_unhealthy_workers_timeout_s
        evaluation_error_after_n_consecutive_skips""",
    ),
    **_each(
        ignored("it always replaces a dead worker, and waits for a slow one", True),
        """restart_failed_env_runners ignore_env_runner_failures max_num_env_runner_restarts
        delay_between_env_runner_restarts_s num_consecutive_env_runner_failures_tolerance
        env_runner_health_probe_timeout_s env_runner_restore_timeout_s sample_timeout_s
        validate_env_runners_after_construction metrics_episode_collection_timeout_s
        sync_filters_on_rollout_workers_timeout_s""",
    ),
    **_each(
        ignored("it places its learner and workers itself", 0, 1, False, True, "auto", "PACK", {}),
        """num_cpus_for_main_process num_cpus_per_learner local_gpu_idx placement_strategy
        create_local_env_runner create_env_on_local_worker""",
    ),
    **_each(
        ignored("it moves rollouts and weights in its own way", 0, False),
        """num_aggregator_actors_per_learner num_multi_gpu_tower_stacks num_gpu_loader_threads
        max_requests_in_flight_per_aggregator_actor max_requests_in_flight_per_learner
        max_requests_in_flight_per_replay_worker learner_queue_size learner_queue_timeout
        timeout_s_sampler_manager timeout_s_aggregator_manager timeout_s_replay_manager
        replay_buffer_num_slots compress_observations remote_worker_envs remote_env_batch_wait_ms
        gym_env_vectorize_mode sample_async policy_map_cache
        policy_states_are_swappable use_env_runner_state_server merge_env_runner_states
        env_runner_state_server_max_concurrency broadcast_env_runner_states
        episode_lookback_horizon simple_queue_size""",
    ),
    **_each(
        ignored("it belongs to a feature that raylite lacks, and that is off", {}, False, 0),
        """input_config input_read_method input_read_method_kwargs input_read_schema
        input_read_episodes input_read_sample_batches input_read_batch_size input_filesystem
        input_filesystem_kwargs input_compress_columns actions_in_input_normalized
        postprocess_inputs shuffle_buffer_size materialize_data materialize_mapped_data
        map_batches_kwargs iter_batches_kwargs dataset_num_iters_per_learner offline_data_class
        ignore_final_observation prelearner_class prelearner_buffer_class prelearner_buffer_kwargs
        prelearner_module_synch_period prelearner_use_recorded_module_states output_config
        output_compress_columns output_max_file_size output_max_rows_per_file output_write_method
        output_write_method_kwargs output_write_episodes output_write_remaining_data
        output_filesystem output_filesystem_kwargs ope_split_batch_by_episode
        offline_evaluation_type offline_evaluation_timeout_s offline_eval_runner_class
        offline_loss_for_module_fn offline_eval_batch_size_per_runner
        offline_eval_rl_module_inference_only offline_eval_runner_health_probe_timeout_s
        offline_eval_runner_restore_timeout_s dataset_num_iters_per_offline_eval_runner
        num_cpus_per_offline_eval_runner num_gpus_per_offline_eval_runner
        custom_resources_per_offline_eval_runner max_requests_in_flight_per_offline_eval_runner
        broadcast_offline_eval_runner_states validate_offline_eval_runners_after_construction
        restart_failed_offline_eval_runners ignore_offline_eval_runner_failures
        max_num_offline_eval_runner_restarts evaluation_auto_duration_min_env_steps_per_sample
        evaluation_auto_duration_max_env_steps_per_sample decay momentum _lr_vf""",
    ),
    "max_requests_in_flight_per_env_runner": ignored("a worker takes one rollout at a time", 1),
    **_each(
        ignored("a checkpoint has one format", False),
        "export_native_model_files checkpoint_trainable_policies_only _use_msgpack_checkpoints",
    ),
}
_UNSUPPORTED: dict[str, Rule] = {
    "num_learners": refused(_ONE_LEARNER, 0, 1),
    **_each(
        refused(_ONE_LEARNER, {}),
        "custom_resources_per_learner custom_resources_for_main_process",
    ),
    "num_gpus_per_env_runner": refused("Workers act on the CPU. Set num_gpus for the learner.", 0),
    **_each(
        refused("Give init() a runtime_env with env_vars.", {}),
        "extra_python_environs_for_driver extra_python_environs_for_worker",
    ),
    **_each(refused("They are read from the environment."), "observation_space action_space"),
    **_each(
        refused(_NO_CONNECTORS),
        "module_to_env_connector learner_connector observation_fn",
    ),
    **_each(
        refused(_NO_CONNECTORS, True),
        """add_default_connectors_to_env_to_module_pipeline
        add_default_connectors_to_module_to_env_pipeline add_default_connectors_to_learner_pipeline
        """,
    ),
    **_each(
        refused("Each algorithm has its own loop and loss.", {}),
        """env_runner_cls learner_class learner_config_dict sample_collector stats_cls_lookup
        before_learn_on_batch _torch_lr_scheduler_classes
        optimizer""",
    ),
    **_each(
        refused("Call evaluate() or get_module() from a callback's on_train_result."),
        "custom_evaluation_function custom_async_evaluation_function",
    ),
    "algorithm_config_overrides_per_module": refused(
        "Give them as policies={id: PolicySpec(config=...)}.", {}
    ),
    "env_task_fn": refused("Call foreach_env() from a callback's on_train_result."),
    "input": refused("It learns only from an environment.", "sampler"),
    **_each(
        refused("It neither reads nor writes recorded experience.", {}, [], False, 0),
        """output input_evaluation offline_sampling off_policy_estimation_methods
        offline_evaluation_interval num_offline_eval_runners""",
    ),
    **_each(
        refused("Give the others of RLlibCallback's events."),
        """on_env_runners_recreated on_evaluate_offline_start on_evaluate_offline_end
        on_offline_eval_runners_recreated""",
    ),
    "opt_type": refused("It always optimises with Adam.", "adam"),
    "is_atari": refused("It recognises Atari games itself."),
    "replay_mode": refused("Each agent's steps are drawn on their own.", "independent"),
    "exploration_config": refused(
        "The policy explores by sampling.", {}, {"type": "StochasticSampling"}
    ),
    "evaluation_duration_unit": refused("Give evaluation_duration in episodes.", "episodes"),
    "no_done_at_end": refused("A time limit bootstraps, and a true end does not.", False),
    "store_buffer_in_checkpoints": refused("A restored run fills its buffer anew.", False),
    "action_mask_key": refused("Name the mask so in the observation.", "action_mask"),
    "min_train_timesteps_per_iteration": refused("Set min_sample_timesteps_per_iteration.", 0),
    **_each(refused("It replays single steps.", 0, 1), "replay_sequence_length burn_in_len"),
    **_each(
        refused("For replay, use DQN, SAC or Ape-X.", 0, 0.0), "replay_proportion replay_ratio"
    ),
    **_each(
        refused(_REMOVE, True),
        """use_critic shuffle_batch_per_epoch shuffle_sequences update_worker_filter_stats
        use_worker_filter_stats synchronize_filters evaluation_force_reset_envs_before_iteration""",
    ),
    **_each(
        refused(_REMOVE, False),
        """_separate_vf_optimizer fake_sampler torch_skip_nan_gradients never_skip_update
        use_state_preprocessor _deterministic_loss _use_beta_distribution use_circular_buffer
        _env_runners_only _skip_learners""",
    ),
    **_each(
        refused(_REMOVE),
        """circular_buffer_num_batches circular_buffer_iterations_per_batch
        target_worker_clipping""",
    ),
    "categorical_distribution_temperature": refused("Explore with the type SoftQ.", 1, 1.0),
}
RULES: dict[str, Rule] = {
    **_HARMLESS,
    **_UNSUPPORTED,
    "_fake_gpus": _fake_gpus,
    "preprocessor_pref": _preprocessor,
    "gpu": _gpu,
}

MODEL_RULES: dict[str, Rule] = {
    "use_lstm": refused(_NO_RECURRENCE, False),
    "use_attention": refused(_NO_RECURRENCE, False),
    **_each(
        ignored("the model has no such part"),
        """lstm_cell_size max_seq_len attention_num_transformer_units attention_dim
        attention_num_heads attention_head_dim attention_memory_inference attention_memory_training
        attention_position_wise_mlp_dim attention_init_gru_gate_bias attention_use_n_prev_actions
        attention_use_n_prev_rewards""",
    ),
    **_each(
        ignored("it has one API stack", True, False),
        """_time_major always_check_shapes _disable_preprocessor_api _disable_action_flattening
        _use_default_native_models""",
    ),
    **_each(
        refused("Write a custom model.", False),
        """no_final_linear fcnet_use_layernorm head_fcnet_use_layernorm encoder_latent_dim
        lstm_use_prev_action lstm_use_prev_reward lstm_use_prev_action_reward fusionnet_hiddens
        fusionnet_activation custom_action_dist free_log_std""",
    ),
    **{
        f"{layer}_{part}_initializer{suffix}": refused("Write a custom model.")
        for layer in (
            "fcnet",
            "conv",
            "conv_transpose",
            "head_fcnet",
            "post_fcnet",
            "lstm",
            "fusionnet",
        )
        for part in ("weights", "kernel", "bias")
        for suffix in ("", "_config", "_kwargs")
    },
    "log_std_clip_param": refused("Write a custom model.", 20, 20.0),
    "custom_preprocessor": refused(_NO_CONNECTORS),
}

SPELLINGS = {
    "framework_str": "framework",
    "input_": "input",
    "model_config_dict": "model",
    "synchronize_filter": "synchronize_filters",
    "custom_stats_cls_lookup": "stats_cls_lookup",
    "num_learner_workers": "num_learners",
    "num_gpus_per_learner_worker": "num_gpus",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "create_env_on_driver": "create_env_on_local_worker",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "custom_eval_function": "custom_evaluation_function",
    "recreate_failed_workers": "restart_failed_env_runners",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "delay_between_worker_restarts_s": "delay_between_env_runner_restarts_s",
    "num_consecutive_worker_failures_tolerance": "num_consecutive_env_runner_failures_tolerance",
    "worker_health_probe_timeout_s": "env_runner_health_probe_timeout_s",
    "worker_restore_timeout_s": "env_runner_restore_timeout_s",
    "validate_workers_after_construction": "validate_env_runners_after_construction",
    "collect_metrics_timeout": "metrics_episode_collection_timeout_s",
    "num_aggregation_workers": "num_aggregator_actors_per_learner",
    "max_requests_in_flight_per_aggregator_worker": "max_requests_in_flight_per_aggregator_actor",
    "max_sample_requests_in_flight_per_worker": "max_requests_in_flight_per_env_runner",
    "max_requests_in_flight_per_sampler_worker": "max_requests_in_flight_per_env_runner",
    "worker_cls": "env_runner_cls",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_train_timesteps_per_reporting": "min_train_timesteps_per_iteration",
}
