"""From a Stable-Baselines3 agent to a model. All that bears on how it was played is used, refused or asked for."""

from pathlib import Path
from typing import Any

from torch import nn

from robustbench_rl.envs.base import EnvSpec
from robustbench_rl.envs.encoding import Normaliser
from robustbench_rl.envs.names import family
from robustbench_rl.errors import UsageError
from robustbench_rl.specs.loading import NO_NORMALISER, LoadOptions
from robustbench_rl.zoo.environments import named_game, refuse_other_physics, warn_of_other_physics
from robustbench_rl.zoo.importers.base import imported_model
from robustbench_rl.zoo.importers.sb3.layers import Sb3Agent
from robustbench_rl.zoo.importers.sb3.live import from_live
from robustbench_rl.zoo.importers.sb3.normalisers import live_normaliser, normaliser_in
from robustbench_rl.zoo.importers.sb3.training_game import TrainingGame, training_game_of, zoo_run
from robustbench_rl.zoo.model import Model, hash_weights


def model_of_file(agent: Sb3Agent, path: Path, name: str, sha256: str, options: LoadOptions) -> Model:
    run, source = zoo_run(path), str(path)
    if run:
        found = run.normaliser if agent.imported.raw_inputs else None
        options = options.model_copy(
            update={"env": options.env or run.game.env_id, "normaliser": options.normaliser or found}
        )
    game = _game_for(options, run.game if run and run.has_settings else None, source)
    if run and run.game.env_id:
        _check_physics(source, run.game.env_id, game)
    if options.normaliser is None and agent.imported.raw_inputs:
        if run and run.normalised:
            raise _ask_for_normaliser(source, "was trained behind VecNormalize")
        # Its settings answer for an off-policy model, whose own evidence is less sure.
        if not (run and run.normalised is False and agent.last_steps and not agent.last_steps.on_policy):
            _refuse_lost_normaliser(agent, game, source, _normaliser_beside(path))
    return _model(agent, name, source, sha256, options, normaliser_in(options), game)


def model_of_live(thing: Any, name: str, options: LoadOptions) -> Model:
    from robustbench_rl.zoo.importers.sb3.predictions import check_against_predict

    agent, vec_env = from_live(thing, name), None if isinstance(thing, nn.Module) else thing.get_env()
    trained_on = None if vec_env is None else training_game_of(vec_env)
    if not (options.env or (trained_on and trained_on.env_id)):
        raise UsageError(
            f"{name} was not trained on a registered game as it stands. Pass env=: an id, or a function that makes "
            "the game with its wrappers."
        )
    options = options.model_copy(update={"env": options.env or (trained_on and trained_on.env_id)})
    game, wrapper = _game_for(options, trained_on, name), None if vec_env is None else thing.get_vec_normalize_env()
    normaliser = normaliser_in(options) if options.normaliser or wrapper is None else live_normaliser(wrapper)
    if options.normaliser is None and wrapper is None:
        _refuse_lost_normaliser(agent, game, name, None)
    model = _model(agent, name, name, hash_weights(agent.imported.network), options, normaliser, game)
    check_against_predict(model, thing, None if options.normaliser else wrapper)
    return model


def _game_for(options: LoadOptions, trained_on: TrainingGame | None, source: str) -> EnvSpec:
    """The named game, with those of the training's wrappers that we have. A factory stands for all of them."""
    game = named_game(options, source)
    if trained_on is None:
        if game.id.startswith("ALE/") and options.preprocessing is None:
            raise UsageError(
                f"On {game.id}, Stable-Baselines3's AtariWrapper skips 16 frames unless the game has frameskip=1, and "
                f"{source} does not show which it had. If it was trained on 4, pass --preprocessing sb3. Otherwise "
                "write a function that makes the game as in training, and pass --env file.py:function."
            )
        return game
    if not game.is_factory and (lacking := trained_on.unsupported_change()):
        raise UsageError(
            f"{source} was trained with {lacking}, which changes the game. Write a function that makes one "
            "gymnasium.Env so, with its wrappers, and pass --env file.py:function."
        )
    time_feature = trained_on.has_time_feature and not game.is_factory
    return game.model_copy(update={"frames": trained_on.frames, "time_feature": time_feature or None})


def _check_physics(source: str, trained_on: str, game: EnvSpec) -> None:
    if game.is_factory:
        refuse_other_physics(source, trained_on, game)
    else:
        warn_of_other_physics(source, trained_on, game.id)


def _normaliser_beside(path: Path) -> Path | None:
    beside = (
        each for each in sorted(path.parent.glob("*.pkl")) if "normali" in each.name.lower() or each.stem == path.stem
    )
    return next(beside, None)


def _refuse_lost_normaliser(agent: Sb3Agent, game: EnvSpec, source: str, beside: Path | None) -> None:
    from robustbench_rl.zoo.importers.sb3.lost_normaliser import why_normalised
    from robustbench_rl.zoo.importers.sb3.spaces import can_be_normalised

    if game.source is None or not can_be_normalised(agent.space):
        return
    if why := why_normalised(agent, game):
        raise _ask_for_normaliser(source, why)
    last = agent.last_steps
    if beside and not (last and last.on_policy and last.steps):  # which would prove that it had none
        raise _ask_for_normaliser(source, f"lies beside {beside.name}, so it may have been trained behind VecNormalize")


def _ask_for_normaliser(source: str, why: str) -> UsageError:
    return UsageError(
        f"{source} {why}. Name its file with --normaliser. "
        f"If its observations were not normalised, pass --normaliser {NO_NORMALISER}."
    )


def _model(
    agent: Sb3Agent,
    name: str,
    source: str,
    sha256: str,
    options: LoadOptions,
    normaliser: Normaliser | None,
    game: EnvSpec,
) -> Model:
    from robustbench_rl.zoo.importers.sb3 import spaces

    if options.masks not in (None, agent.masked):
        raise UsageError(f"{source} shows itself whether it plays with action masks. Leave out --masks.")
    chosen: dict[str, Any] = {}
    if game.source:
        chosen = spaces.fitting_options(agent, game, options.frames or game.frames, normaliser, source)
        chosen["channels"] = options.channels or chosen.get("channels")
        if game.source.is_old_ant:
            given = options.contact_forces
            chosen["contact_forces"] = spaces.saw_contact_forces(agent, normaliser, source) if given is None else given
            normaliser = normaliser and spaces.without_unseen_contacts(normaliser)
    elif family(game.id) == "atari" and agent.space.shape and agent.space.shape[0] != 4:
        chosen["frames"] = options.frames or min(agent.space.shape[0], 16)
    game = game.model_copy(update={"masks": agent.masked or None})
    return imported_model(agent.imported, name, source, sha256, options.model_copy(update=chosen), normaliser, game)
