"""hopper-ppo-bcl inside other agents' boxes: python benchmarks/same_box.py hopper-ppo-wocar

eps is in the deviations of an agent's own normaliser, so two agents at one eps meet different boxes. This gives our
agent another's deviations, and scales its first layer so that it acts as before.
"""

import argparse
from dataclasses import replace

import torch
from torch import nn

from robustbench_rl.api import evaluate, load_model
from robustbench_rl.zoo.model import Model, hash_weights

OURS = "hopper-ppo-bcl"


def in_box_of(rival: str) -> Model:
    model = load_model(OURS)
    ours, theirs = model.env.normaliser, load_model(rival).env.normaliser
    assert ours
    assert theirs
    wider = torch.tensor(theirs.deviation) / torch.tensor(ours.deviation)
    print(f"{rival}'s box is {wider.min():.2f} to {wider.max():.2f} times as wide, by entry")
    for layer in model.policy.modules():
        if isinstance(layer, nn.Linear) and layer.in_features == len(wider):
            layer.weight.data *= wider
    env = model.env.model_copy(update={"normaliser": ours.model_copy(update={"deviation": theirs.deviation})})
    return replace(model, name=f"in the box of {rival}", env=env, sha256=hash_weights(model.policy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rivals", nargs="+")
    models = [in_box_of(rival) for rival in parser.parse_args().rivals]
    rows = evaluate(models, attack="standard", episodes=50, precision="fp32")
    print(rows[["model", "attack", "eps", "mean", "sem"]].to_string(index=False))


if __name__ == "__main__":
    main()
