"""Stable-Baselines3's files: model.save() and policy.save(). What they cannot prove of their network is refused."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustbench_rl.errors import UsageError
from robustbench_rl.zoo.checkpoints import Contents, checked, read_contents, reading, under
from robustbench_rl.zoo.importers import FACTORY_ADVICE, Imported, dense_layer, nature_network
from robustbench_rl.zoo.inert.pickles import Malformed, StandIn
from robustbench_rl.zoo.inert.torch_files import Archive
from robustbench_rl.zoo.inert.values import as_array

_POLICIES = re.compile(r"stable_baselines3\.(common|dqn)\.policies|sb3_contrib\.qrdqn\.policies")
_EXTRACTORS = "stable_baselines3.common.torch_layers."
_ACTIVATIONS = "torch.nn.modules.activation."
_CNN = ("cnn.0", "cnn.2", "cnn.4", "linear.0")
_MOST_JSON_BYTES = 64 << 20
_ADVICE = f"If you trust it, load it with Stable-Baselines3 and pass the model to rb.evaluate. {FACTORY_ADVICE}"


class Described(NamedTuple):
    """What a file says of its network beside the weights. None is the algorithm's default."""

    activation: str | None = None
    extractor: str | None = None
    scales_images: bool = True
    actions: int | None = None
    had_vec_normalize: bool = False


def is_model_zip(archive: Archive) -> bool:
    return {"policy.pth", "data"} <= set(archive.names)


def from_model_zip(archive: Archive, source: str) -> Imported:
    """The member `data` is JSON with pickles inside. Only its plain fields are read."""
    with reading(source):
        text, weights = archive.read("data"), archive.read("policy.pth")
        try:
            described, policy = _described_by_json(json.loads(text[:_MOST_JSON_BYTES]))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise Malformed from error
    if policy and not _POLICIES.fullmatch(policy):
        raise UsageError(
            f"{source} has a policy from {policy[:80]}, whose weights do not say what it computes. {_ADVICE}"
        )
    return _imported(read_contents(weights, source).tensors, described, source)


def _described_by_json(data: dict[str, Any]) -> tuple[Described, str]:
    settings = data.get("policy_kwargs", {})

    def class_name(key: str) -> str | None:
        return str(settings[key]).removeprefix("<class '").removesuffix("'>") if key in settings else None

    described = Described(
        class_name("activation_fn"),
        class_name("features_extractor_class"),
        str(settings.get("normalize_images")) != "False",
        int(data["action_space"]["n"]) if "n" in data.get("action_space", {}) else 0,
        # Only PPO and A2C leave this unset without one.
        had_vec_normalize="n_steps" in data and "gae_lambda" in data and data.get("_last_original_obs") is not None,
    )
    return described, str(data.get("policy_class", {}).get("__module__", ""))


def is_saved_policy(contents: Contents) -> bool:
    root = contents.root
    return isinstance(root, dict) and isinstance(root.get("data"), dict) and "action_space" in root["data"]


def from_saved_policy(contents: Contents, source: str) -> Imported:
    data = contents.root["data"]

    def class_name(key: str) -> str | None:
        return None if key not in data else data[key].name if isinstance(data[key], StandIn) else "something unknown"

    with reading(source):
        count = data["action_space"].attributes.get("n", 0) if isinstance(data["action_space"], StandIn) else 0
        actions = int(as_array(count).clip(0, 2**31).sum(where=as_array(count) >= 0))
    described = Described(
        class_name("activation_fn"),
        class_name("features_extractor_class"),
        data.get("normalize_images") is not False,
        actions,
    )
    return _imported(under("state_dict.", contents.tensors), described, source)


def is_bare_weights(tensors: Mapping[str, Tensor]) -> bool:
    return bool(tensors.keys() & {"q_net.q_net.0.weight", "quantile_net.quantile_net.0.weight", "action_net.weight"})


def from_bare_weights(tensors: Mapping[str, Tensor], source: str) -> Imported:
    """A zip's policy.pth. On Atari it is taken for the default network, as the other libraries' weights are."""
    if "quantile_net.quantile_net.0.weight" in tensors or not any(
        "features_extractor.cnn.0." in key for key in tensors
    ):
        raise UsageError(
            f"{source} holds Stable-Baselines3 weights alone, which do not show their activation or the number of "
            "actions. Pass the whole zip."
        )
    return _imported(tensors, Described(), source)


def _imported(tensors: Mapping[str, Tensor], described: Described, source: str) -> Imported:
    if described.actions == 0:
        raise UsageError(f"{source} is for actions that are not Discrete. Only discrete actions are supported.")
    if described.extractor not in (None, f"{_EXTRACTORS}NatureCNN", f"{_EXTRACTORS}FlattenExtractor"):
        raise UsageError(
            f"{source} has the custom features extractor {str(described.extractor)[:80]}, whose weights do not say "
            f"what it computes. {_ADVICE}"
        )
    try:
        return _built(checked(tensors, source), described, source)
    except (KeyError, ValueError, IndexError, RuntimeError, TypeError) as error:
        if isinstance(error, UsageError):
            raise
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{source} looks like a Stable-Baselines3 model, but {problem}. {_ADVICE}") from None


def _built(tensors: Mapping[str, Tensor], described: Described, source: str) -> Imported:
    if is_actor_critic := "action_net.weight" in tensors:
        extractor = under("pi_features_extractor.", tensors) or under("features_extractor.", tensors)  # before 1.7
        stages = [under(f"mlp_extractor.{name}.", tensors) for name in ("shared_net", "policy_net")]
        last = under("action_net.", tensors)
        if unknown := [key for key in tensors if not re.match(r"(\w\w_)?features_ex|mlp_ex|action_net|value_net", key)]:
            raise ValueError(f"it also has {unknown[0]}")
    else:
        name = "quantile_net" if "quantile_net.quantile_net.0.weight" in tensors else "q_net"
        extractor, head = under(f"{name}.features_extractor.", tensors), under(f"{name}.{name}.", tensors)
        final = f"{max(int(key.split('.')[0]) for key in head or ['0'])}."
        stages, last = [{key: value for key, value in head.items() if not key.startswith(final)}], under(final, head)
        if name == "quantile_net":  # it acts on the mean of its quantiles, and the last layer is linear
            last = {key: value.float().unflatten(0, (-1, described.actions)).mean(0) for key, value in last.items()}
    activation = _activation(described.activation or _ACTIVATIONS + ("Tanh" if is_actor_critic else "ReLU"))
    hidden = [layer for stage in stages for layer in _hidden_layers(stage, activation)]
    agent = "ppo" if is_actor_critic else "dqn"
    if not extractor:
        module = nn.Sequential(nn.Flatten(), *hidden, dense_layer(last))
        return Imported(module, agent, "gymnasium", None, raw_inputs=True, needs_normaliser=described.had_vec_normalize)
    if not described.scales_images:
        raise UsageError(f"{source} scales its images in a way that it does not record. {_ADVICE}")
    named = dict(extractor) | {f"last.{key}": value for key, value in last.items()}
    if hidden:
        features = nature_network(extractor, "plain", list(_CNN), hidden=False)
        return Imported(
            nn.Sequential(*features.decision_layers(), nn.ReLU(), *hidden, dense_layer(last)), agent, "atari", "sb3"
        )
    if not is_actor_critic:
        return Imported(nature_network(named, "plain", [*_CNN, "last"]), agent, "atari", "sb3")
    # The value head is right only if the two share their features, as they do by default. No attack uses it.
    value = under("value_net.", tensors)
    if value["weight"].shape[1] != last["weight"].shape[1]:
        value = {key: torch.zeros_like(each[:1]) for key, each in last.items()}
    named |= {f"value.{key}": each for key, each in value.items()}
    return Imported(nature_network(named, "actor-critic", [*_CNN, "last", "value"]), agent, "atari", "sb3")


def _activation(name: str) -> type[nn.Module]:
    """Only torch's own, which Stable-Baselines3 builds without arguments."""
    short = name.removeprefix(_ACTIVATIONS)
    if name == "torch.nn.modules.linear.Identity":
        return nn.Identity
    if not (name.startswith(_ACTIVATIONS) and short in nn.modules.activation.__all__):
        raise ValueError(f"its activation is {name[:80]}, which is not one of torch's")
    return getattr(nn, short)


def _hidden_layers(stage: Mapping[str, Tensor], activation: type[nn.Module]) -> list[nn.Module]:
    """Linear layers at the even places, each followed by an activation, which may have weights too."""
    layers: list[nn.Module] = []
    while f"{len(layers)}.weight" in stage:
        layers += [dense_layer(under(f"{len(layers)}.", stage)), activation()]
    nn.Sequential(*layers).load_state_dict(stage)
    return layers
