"""Stable-Baselines3's files: model.save() and policy.save(). What they cannot prove of their network is refused."""

import base64
import io
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from robustbench_rl.errors import UsageError
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.checkpoints import Contents, checked, read_contents, reading, under
from robustbench_rl.zoo.importers.base import CheckpointFile, fitting_layers
from robustbench_rl.zoo.importers.sb3.layers import (
    ADVICE,
    Bounds,
    Described,
    LastSteps,
    Sb3Agent,
    box_agent,
    discrete_agent,
)
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn, unpickle
from robustbench_rl.zoo.inert.torch_files import Archive, is_zip
from robustbench_rl.zoo.inert.values import as_array

_POLICIES = re.compile(
    r"stable_baselines3\.(common|dqn|sac|td3)\.policies|sb3_contrib\.(qrdqn|tqc|common\.(maskable|recurrent))\.policies"
)
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}" for name in ("NatureCNN", "FlattenExtractor", "CombinedExtractor")
]
_MOST_JSON_BYTES = 64 << 20


def import_stable_baselines(file: CheckpointFile, options: LoadOptions) -> Sb3Agent | None:
    with reading(file.source):
        archive = Archive(file.content, file.source) if is_zip(file.content) else None
    if archive and {"policy.pth", "data"} <= set(archive.names):
        return _from_model_zip(archive, file.source)
    root, tensors = file.contents.root, file.contents.tensors
    if isinstance(root, dict) and isinstance(root.get("data"), dict) and "action_space" in root["data"]:
        return _from_saved_policy(file.contents, file.source)
    marks = {"q_net.q_net.0.weight", "quantile_net.quantile_net.0.weight", "action_net.weight", "critic.qf0.0.weight"}
    return _from_bare_weights(tensors, file.source) if tensors.keys() & marks else None


def _from_model_zip(archive: Archive, source: str) -> Sb3Agent:
    """The member `data` is JSON with pickles inside. Only the inert reader sees any of those."""
    with reading(source):
        text, tensors = archive.read("data"), read_contents(archive.read("policy.pth"), source).tensors
        try:
            data = json.loads(text[:_MOST_JSON_BYTES])
            policy = str(data.get("policy_class", {}).get("__module__", ""))
            described, space = _described_by_json(data), _unpickled(data["observation_space"])
            last = (_arrays(_unpickled(data.get(key))) for key in ("_last_obs", "_last_original_obs"))
            last_steps = LastSteps("gae_lambda" in data, int(data.get("num_timesteps", 0)), *last)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise Malformed from error
    if policy and not _POLICIES.fullmatch(policy):
        raise UsageError(
            f"{source} has a policy from {policy[:80]}, whose weights do not say what it computes. {ADVICE}"
        )
    agent = _agent(tensors, described, space, source)
    return replace(agent, masked="maskable" in policy, last_steps=last_steps)


def _unpickled(entry: Any) -> Any:
    return None if entry is None else unpickle(io.BytesIO(base64.b64decode(entry[":serialized:"])))


def _arrays(saved: Any) -> Any:
    if isinstance(saved, dict):
        return {key: as_array(value) for key, value in saved.items()}
    return None if saved is None else as_array(saved)


def _described_by_json(data: dict[str, Any]) -> Described:
    settings, space = data.get("policy_kwargs", {}), data.get("action_space", {})

    def class_name(key: str) -> str | None:
        return str(settings[key]).removeprefix("<class '").removesuffix("'>") if key in settings else None

    return Described(
        class_name("activation_fn"),
        class_name("features_extractor_class"),
        str(settings.get("normalize_images")) != "False",
        int(space.get("n", 0)) if "Discrete" in str(space.get(":type:", "Discrete")) else 0,
        action_bounds=_box_bounds(_unpickled(space)) if "low" in space else None,
        squashes=str(settings.get("squash_output")) == "True",
        clip_mean=float(settings.get("clip_mean", 2)),
    )


def _box_bounds(space: Any) -> Bounds | None:
    if not (isinstance(space, StandIn) and space.name.endswith(".Box")):
        return None
    low, high = (tuple(as_array(space.attributes.get(end)).ravel().tolist()) for end in ("low", "high"))
    if not (0 < len(low) == len(high) and np.isfinite([low, high]).all()):
        raise Malformed
    return low, high


def _from_saved_policy(contents: Contents, source: str) -> Sb3Agent:
    data = contents.root["data"]

    def class_name(key: str) -> str | None:
        return None if key not in data else data[key].name if isinstance(data[key], StandIn) else "something unknown"

    with reading(source):
        count = data["action_space"].attributes.get("n", 0) if isinstance(data["action_space"], StandIn) else 0
        actions = int(as_array(count).clip(0, 2**31).sum(where=as_array(count) >= 0))
        bounds, clip_mean = _box_bounds(data["action_space"]), as_array(data.get("clip_mean", 2)).max(initial=0)
    described = Described(
        class_name("activation_fn"),
        class_name("features_extractor_class"),
        data.get("normalize_images") is not False,
        actions,
        action_bounds=bounds,
        squashes=data.get("squash_output") is True,
        clip_mean=float(clip_mean),
    )
    agent = _agent(under("state_dict.", contents.tensors), described, data.get("observation_space"), source)
    # MaskablePPO's policy saves the same weights as PPO's, and none of its settings for gSDE.
    return replace(
        agent, masked="action_net.weight" in under("state_dict.", contents.tensors) and "use_sde" not in data
    )


def _from_bare_weights(tensors: Mapping[str, Tensor], source: str) -> Sb3Agent:
    """A zip's policy.pth. On Atari it is taken for the default network, as the other libraries' weights are."""
    if "quantile_net.quantile_net.0.weight" in tensors or not any(
        "features_extractor.cnn.0." in key for key in tensors
    ):
        raise UsageError(
            f"{source} holds Stable-Baselines3 weights alone, which do not show their activation or the number of "
            "actions. Pass the whole zip."
        )
    from gymnasium import spaces

    frames = next(value for key, value in tensors.items() if "features_extractor.cnn.0." in key).shape[1:2] or (1,)
    return _agent(tensors, Described(), spaces.Box(0, 255, (min(frames[0], 16), 84, 84), np.uint8), source)


def _agent(tensors: Mapping[str, Tensor], described: Described, saved_space: Any, source: str) -> Sb3Agent:
    from gymnasium import Space

    from robustbench_rl.zoo.importers.sb3.spaces import holds_images, is_image, space_of

    with reading(source):
        space = saved_space if isinstance(saved_space, Space) else space_of(saved_space)
    if holds_images(space):
        raise UsageError(f"{source} observes a Dict with images in it, and we support only Dicts of vectors.")
    described = described._replace(obs_shape=space.shape or (), sees_pixels=is_image(space))
    if described.actions == 0 and not described.action_bounds:
        raise UsageError(f"{source} is for actions that are neither Discrete nor a Box, which are not supported.")
    if described.extractor not in (None, *_EXTRACTORS):
        raise UsageError(
            f"{source} has the custom features extractor {str(described.extractor)[:80]}, whose weights do not say "
            f"what it computes. {ADVICE}"
        )
    with fitting_layers(source, "a Stable-Baselines3 model", ADVICE):
        imported = (box_agent if described.action_bounds else discrete_agent)(checked(tensors, source), described)
    return Sb3Agent(
        imported, space, from_old_gym=isinstance(saved_space, StandIn) and saved_space.name.startswith("gym.")
    )
