"""One box for every agent: eps in deviations that belong to the game, and not to each agent's normaliser."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.deviations import Deviations, agent_deviations, robot_deviations
from robustbench_rl.envs.names import family, game
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.loading import LoadOptions
from robustbench_rl.zoo.loading import load
from robustbench_rl.zoo.model import Model
from robustbench_rl.zoo.user_policies import with_game_variant

StoredGame = Mapping[str, Any]  # what a folder says of a game: its eps_unit, eps_scale and eps_scale_of, if any


class _Box(NamedTuple):
    deviations: Deviations
    owner: str | None = None  # the model that they come from, as a command names it


def in_shared_boxes(models: Sequence[Model], options: LoadOptions, stored: Mapping[str, StoredGame]) -> list[Model]:
    """Those models that have eps in deviations, each in its game's box. A folder that was begun in `std` keeps it."""
    boxes: dict[str, _Box] = {}
    found = []
    for model in models:
        known = stored.get(model.env.id, {})
        if _is_shared(model, known):
            if model.env.id not in boxes:
                boxes[model.env.id] = _box_for(model, models, options, known)
            model = _in_box(model, boxes[model.env.id])
        found.append(model)
    return found


def parent_in_shared_box(parent: Model, options: LoadOptions, stored: StoredGame) -> Model:
    """For robust training. Without a table or --eps-scale, a parent's own deviations are the game's."""
    if parent.chosen_unit or (_is_shared(parent, stored) and robot_deviations(parent.env)):
        (parent,) = in_shared_boxes([parent], options, {parent.env.id: stored})
    return parent


def for_a_new_network(env: EnvSpec, options: LoadOptions, stored: StoredGame) -> EnvSpec:
    """For robust training behind a running normaliser. Without a table or --eps-scale, its deviations are learnt."""
    if options.eps_unit == "std" or (stored and "eps_scale" not in stored):
        return env
    deviations = _named_box(env, [], options).deviations if options.eps_scale else robot_deviations(env)
    return env.model_copy(update={"eps_scale": deviations})


def _is_shared(model: Model, stored: StoredGame) -> bool:
    if model.chosen_unit:
        return model.chosen_unit == "shared"
    return model.env.eps_unit == "shared" or (model.env.eps_unit == "std" and stored.get("eps_unit") != "std")


def _box_for(first: Model, models: Sequence[Model], options: LoadOptions, stored: StoredGame) -> _Box:
    if family(first.env.id) != "gymnasium" or len(describe(first.env).obs_shape) > 1:
        raise UsageError(f"--eps-unit shared is for vectors, and {first.env.id} shows images. Leave it out.")
    if options.eps_scale:
        return _named_box(first.env, models, options)
    if "eps_scale" in stored:
        return _Box(tuple(stored["eps_scale"]), stored.get("eps_scale_of"))
    if deviations := robot_deviations(first.env):
        return _Box(deviations)
    if deviations := agent_deviations(first.env):
        return _Box(deviations, _as_typed(first))
    raise UsageError(
        f"{first.name} has no normaliser to take the deviations of {first.env.id} from. "
        "Name a model that has one with --eps-scale."
    )


def _named_box(env: EnvSpec, models: Sequence[Model], options: LoadOptions) -> _Box:
    assert options.eps_scale
    named = [model for model in models if str(options.eps_scale) in (model.name, _as_typed(model))]
    alike = LoadOptions(env=options.env, checkpoints=options.checkpoints, library=options.library, score=options.score)
    owner = named[0] if named else load(options.eps_scale, alike)
    if game(owner.env.id) != game(env.id) and not env.is_factory:
        raise UsageError(f"--eps-scale {owner.name} plays {owner.env.id}, not {env.id}. Name a model of that game.")
    if not (deviations := agent_deviations(owner.env)):
        raise UsageError(f"--eps-scale {owner.name} has no normaliser. Name a model that has one.")
    return _Box(deviations, _as_typed(owner))


def _as_typed(model: Model) -> str:
    return str(model.about.get("flags", {}).get("model", model.name))


def _in_box(model: Model, box: _Box) -> Model:
    spec = describe(model.env.model_copy(update={"eps_unit": "shared", "eps_scale": box.deviations})).spec
    about = {**model.about, "eps_scale_of": box.owner}
    raw = model.with_raw_inputs
    with_raw_inputs = partial(_after_loading, raw, box) if raw else None
    return replace(with_game_variant(model, spec), about=about, with_raw_inputs=with_raw_inputs)


def _after_loading(load_model: Callable[[], Model], box: _Box) -> Model:
    return _in_box(load_model(), box)
