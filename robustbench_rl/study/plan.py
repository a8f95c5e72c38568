"""From a study's file to its runs. Each method is tried on an untrained stand-in, so that mistakes show at once."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from robustbench_rl.api import plan_evaluation
from robustbench_rl.curriculum.plan import CurriculumPlan
from robustbench_rl.curriculum.request import make_plan
from robustbench_rl.errors import UsageError
from robustbench_rl.evaluation.plan import EvaluationPlan
from robustbench_rl.schema import differences
from robustbench_rl.specs.cards import Training
from robustbench_rl.specs.catalogue import NO_DEFENCE
from robustbench_rl.specs.curriculum import Recipe
from robustbench_rl.specs.study import Study
from robustbench_rl.specs.threats import name_of, parse_sizes, typed_size
from robustbench_rl.study.runs import Run, Values
from robustbench_rl.training.manifest import fingerprints
from robustbench_rl.training.request import checked_run
from robustbench_rl.training.run import TrainingRun
from robustbench_rl.user_code.fingerprints import changes_between
from robustbench_rl.user_code.imports import each_file_run_once
from robustbench_rl.zoo.model import Model

Trial = TrainingRun | CurriculumPlan | EvaluationPlan  # what a run would do, on the stand-in


@dataclass(frozen=True)
class Cell:
    """One method from one seed on one game."""

    env: str
    method: str
    run: Run


@dataclass
class StudyPlan:
    study: Study
    parents: list[Run]
    cells: list[Cell]
    trials: dict[Path, list[Trial]]  # by each run's folder
    grids: dict[str, list[float]]  # by game


@each_file_run_once()
def plan_study(study: Study, folder: Path, device: str) -> StudyPlan:
    plan = StudyPlan(study, [], [], {}, {})
    for env in study.envs:
        _add_game(plan, env, folder.absolute(), device)
    for run in (*plan.parents, *(cell.run for cell in plan.cells)):
        _refuse_another_run(run)
    return plan


def _add_game(plan: StudyPlan, env: str, folder: Path, device: str) -> None:
    study, for_parents = plan.study, {"agent": plan.study.agent, "env": env, **plan.study.train}
    with _naming("[train]", env):
        first, _ = checked_run(for_parents | {"device": "cpu"}, dry_run=True)
        stand_in = _stand_in(first)
    if first.env.id in plan.grids:
        raise UsageError(f"The game {first.env.id} is listed twice. Keep one.")
    played: Values = {"attack": list(study.attacks), "eps": list(study.eps), "episodes": study.episodes}
    played |= {"threat": study.threat, "step_share": study.step_share, "max_steps": study.max_steps}
    played |= {"seed": study.first_episode} if study.first_episode else {}
    played |= {"env": env} if first.env.is_factory else {}  # a card alone may not run a game's code
    with _naming("The evaluation", env):
        evaluation = plan_evaluation(stand_in, None, device="cpu", **played)
        (threat,) = {cell.threat for cell in evaluation.cells}
        plan.grids[first.env.id] = grid = parse_sizes(study.eps, threat, stand_in.env.eps_unit)
    target: Values = {"eps": typed_size(grid[-1], name_of(threat), stand_in.env.eps_unit)}
    target |= {key: played[key] for key in ("threat", "step_share") if key in study.model_fields_set}

    methods = {}
    for name, table in study.methods.items():
        with _naming(f"[methods.{name}]", env):
            methods[name] = _method(table, target, stand_in)
    here, machine = folder / _folder_name(first.env.id), {"device": device, "final_attack": False}
    for seed in study.training_seeds:
        training = for_parents | machine | {"seed": seed, "threads": 1}
        identity = _identity(study.train | {"agent": study.agent.lower()}, first)
        parent = Run(f"the parent of seed {seed} on {env}", here / "parents" / f"seed-{seed}", None, training, identity)
        plan.parents.append(parent := replace(parent, working_folder=Path.cwd()))
        plan.trials[parent.folder] = [first]
        for name, (arguments, trial) in methods.items():
            alone = {"workers": 1} if "variant" in (arguments or {}) else {"threads": 1}
            run = Run(
                f"{name} from seed {seed} on {env}",
                here / f"method-{name}" / f"seed-{seed}",
                parent,
                arguments and arguments | machine | alone | {"seed": seed} | {"env": played.get("env")},
                _identity(arguments or {}, trial) | {"parent": identity},
                f"{name}-seed{seed}",
                played | {"device": device, "workers": 1},
                Path.cwd(),
            )
            plan.cells.append(Cell(first.env.id, name, run))
            plan.trials[run.folder] = [evaluation, *([trial] if trial else [])]


def _stand_in(run: TrainingRun) -> Model:
    network = run.network()
    _try_learner(run)
    history = (Training(command="", steps=0, seed=0, settings=run.settings.plain()),)
    return replace(run.as_model(network), name="the parent", history=history)


def _try_learner(run: TrainingRun) -> None:
    with closing(run.learner(network := run.network(), 0, run.resources(network)._replace(emulator_processes=0)).envs):
        pass


def _method(
    table: Values, target: Values, stand_in: Model
) -> tuple[Values | None, TrainingRun | CurriculumPlan | None]:
    """The arguments that train it, and what they would do. A curriculum's keys for its phases go under `train`."""
    if not table:
        return None, None
    if "variant" in table:
        of_recipe = Recipe.model_fields.keys() | {"robust", "recipe"}
        phases = {key: value for key, value in table.items() if key not in of_recipe}
        arguments = target | {key: table[key] for key in table if key in of_recipe}
        arguments |= {"train": table.get("train", {}) | phases} if phases else {}
        curriculum = make_plan(arguments | {"from": stand_in, "device": "cpu"})
        for stage in curriculum.stages:
            _try_learner(curriculum.training_run(curriculum.typical_settings(stage.loss), curriculum.parent, ""))
        return arguments, curriculum
    arguments = (target if str(table.get("robust", NO_DEFENCE)).lower() != NO_DEFENCE else {}) | table
    run, _ = checked_run(arguments | {"from": stand_in, "device": "cpu"}, dry_run=True)
    _try_learner(run)
    return arguments, run


def _identity(arguments: Values, trial: TrainingRun | CurriculumPlan | None) -> Values:
    """As JSON gives it back, so that it can be compared with a stored one."""
    code = {}
    if isinstance(trial, CurriculumPlan):
        trial = trial.training_run(trial.typical_settings(trial.stages[0].loss), trial.parent, "")
    if trial:
        code = fingerprints(trial.env, trial.settings, None, trial.defence, trial.user_threat)
    return json.loads(json.dumps({"arguments": arguments, "code": code}, default=str))


def _refuse_another_run(run: Run) -> None:
    """Only a run that failed may be changed. It then starts again."""
    if not (record := run.record) or record["failure"]:
        return
    before, now = record["identity"], run.identity
    if changes := differences(before["arguments"], now["arguments"]) or changes_between(before["code"], now["code"]):
        raise UsageError(
            f"{run.folder} holds {run.title}, trained otherwise ({'; '.join(changes)}). "
            "Give the method a new name, delete its folder, or choose another --out."
        )


@contextmanager
def _naming(part: str, env: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{part}, on {env}: {error}") from None


def _folder_name(env_id: str) -> str:
    plain = re.sub(r"[^\w.-]+", "-", env_id)
    return plain if plain == env_id else f"{plain[-60:]}-{hashlib.sha256(env_id.encode()).hexdigest()[:6]}"
