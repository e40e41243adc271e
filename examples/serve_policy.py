"""Serves an RLlib policy with NumPy alone: the replicas import neither gymnasium nor PyTorch.

python examples/serve_policy.py cartpole   # trains and exports; needs raylite[rllib]
raylite serve run --app-dir examples serve_policy:build folder=cartpole
curl localhost:8000 -d '{"observation": [0.0, 0.1, 0.02, -0.1]}'
"""

import os
import runpy
import sys

from starlette.responses import PlainTextResponse

from raylite import serve


@serve.deployment
class Agent:
    def __init__(self, folder):
        # The export is two files: the weights, and the code that runs them.
        policy_class = runpy.run_path(os.path.join(folder, "policy.py"))["Policy"]
        self.policy = policy_class(os.path.join(folder, "policy.npz"))

    async def __call__(self, request):
        try:
            return {"action": self.policy((await request.json())["observation"])}
        except (KeyError, TypeError, ValueError):
            return PlainTextResponse('Send {"observation": [...]}, in the policy\'s shape.', 400)


def build(args):
    return Agent.bind(os.path.abspath(args["folder"]))


def train(folder):
    from raylite.rllib.algorithms.ppo import PPOConfig

    algorithm = PPOConfig().environment("CartPole-v1").debugging(seed=0).build()
    for _ in range(50):
        algorithm.train()
        print("Mean return:", score := algorithm.evaluate(20)["episode_reward_mean"])
        if score == 500:
            break
    algorithm.export_policy_model(folder)
    algorithm.stop()


if __name__ == "__main__":
    train(sys.argv[1])
