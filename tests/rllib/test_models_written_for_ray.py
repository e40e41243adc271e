"""Custom models of RLlib's two kinds, which exist under `raylite run`. They need PyTorch."""

import pytest

pytest.importorskip("torch")

PREAMBLE = """
import gymnasium, numpy as np, torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.utils.annotations import override
from ray.rllib.utils.framework import try_import_torch
from support.toy_envs import Aim

_, nn = try_import_torch()

class Doors(gymnasium.Env):
    observation_space = Dict({"open": Box(0, 1, (3,)), "cue": Discrete(3)})
    action_space = Discrete(3)

    def __init__(self, config=None): ...

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cue, shut = self.np_random.permutation(3)[:2]
        self.seen = {"open": np.float32(np.arange(3) != shut), "cue": cue}
        return self.seen, {}

    def step(self, action):
        assert self.seen["open"][action]
        return self.seen, float(action == self.seen["cue"]), True, False, {}

def trained(config, goal=1):
    algorithm = config.debugging(seed=0).training(lr=0.003).build_algo()
    while algorithm.evaluate(50)["episode_reward_mean"] < goal:
        assert algorithm.train()["timesteps_total"] < 50_000
    assert algorithm.iteration
    restored = Algorithm.from_checkpoint(algorithm.save("saved"))
    algorithm.stop()
    assert restored.evaluate(50)["episode_reward_mean"] > 0.75
    return restored

def refusal(config):
    try:
        config.build_algo().train()
    except (TypeError, ValueError) as error:
        return str(error)
"""

OLDER = """
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.models import ModelCatalog
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.utils.torch_utils import FLOAT_MIN

class Masked(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, scale):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        nn.Module.__init__(self)
        cue = Box(0, 1, (obs_space.original_space["cue"].n,))
        self.inner = FullyConnectedNetwork(cue, action_space, num_outputs, model_config, name)
        self.scale = scale

    @override(TorchModelV2)
    def forward(self, input_dict, state, seq_lens):
        logits, _ = self.inner({"obs": self.scale * input_dict["obs"]["cue"]})
        return logits + torch.clamp(input_dict["obs"]["open"].log(), min=FLOAT_MIN), state

    def value_function(self):
        return self.inner.value_function()

class Stateful(FullyConnectedNetwork):
    def get_initial_state(self):
        return [torch.zeros(1)]

ModelCatalog.register_custom_model("masked", Masked)
model = {"custom_model": "masked", "custom_model_config": {"scale": 2}}
trained(PPOConfig().environment(Doors).training(model=model).env_runners(num_env_runners=1))
trained(PPOConfig().environment(Aim).training(model={"custom_model": FullyConnectedNetwork}), 0.85)
assert "state" in refusal(PPOConfig().environment(Aim).training(model={"custom_model": Stateful}))
assert "dueling=False" in refusal(DQNConfig().environment(Doors).training(model=model))
trained(DQNConfig().environment(Doors).training(model=model, dueling=False, hiddens=[]))
assert "PPO" in refusal(SACConfig().environment(Doors).training(model=model))
assert get_preprocessor(Discrete(3))(Discrete(3)).transform(1).tolist() == [0, 1, 0]
"""

NEWER = """
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

class Masked(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.embed = nn.Embedding(self.observation_space["cue"].n, self.model_config["width"])
        self.policy = nn.Linear(self.model_config["width"], self.action_space.n)
        self.value = nn.Linear(self.model_config["width"], 1)

    def _forward(self, batch, **kwargs):
        features = self.embed(batch[Columns.OBS]["cue"])
        logits = self.policy(features) + batch[Columns.OBS]["open"].log()
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: features}

    def compute_values(self, batch, embeddings=None):
        return self.value(embeddings).squeeze(-1)

class Flat(TorchRLModule):
    def setup(self):
        self.layer = nn.Linear(self.observation_space.shape[0], 5)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.layer(batch[Columns.OBS])[:, 1:]}

    def compute_values(self, batch):
        return self.layer(batch[Columns.OBS])[:, 0]

config = PPOConfig().environment(Doors)
config.rl_module(rl_module_spec=RLModuleSpec(module_class=Masked), model_config={"width": 4})
module = trained(config).get_module()
assert type(module).__name__ == "Masked"
seen = {"cue": torch.arange(3), "open": torch.ones(3, 3)}
logits = module.forward_inference({Columns.OBS: seen})[Columns.ACTION_DIST_INPUTS]
chances = module.get_inference_action_dist_cls().from_logits(logits)
assert torch.equal(chances.to_deterministic().sample(), torch.arange(3))

config.env_runners(env_to_module_connector=lambda env, spaces, device: FlattenObservations())
assert "must give 3 inputs" in refusal(config.rl_module(rl_module_spec=RLModuleSpec(Flat)))
"""


@pytest.mark.parametrize("program", [OLDER, NEWER], ids=["TorchModelV2", "TorchRLModule"])
def test_it_learns_is_restored_and_names_what_is_unsupported(program, start_python, tmp_path):
    (tmp_path / "program.py").write_text(f"{PREAMBLE}{program}print('done')")
    run = start_python("-m", "raylite", "run", tmp_path / "program.py", cwd=tmp_path)
    assert run.finish().stdout.endswith("done\n")
