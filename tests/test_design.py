"""The cuts that docs/architecture.md promises. Import-linter holds the layers."""

import ast
import re
from collections import Counter

import pytest
import torch
from support import ROOT

import robustbench_rl as rb
from robustbench_rl.threat_model import ThreatModel
from robustbench_rl.training.defences import registry

PACKAGE = ROOT / "robustbench_rl"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def nodes(source, kind):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kind)]


def test_only_the_threat_model_knows_the_unit_of_eps_and_the_valid_range():
    """Games define their own observations, so they are left out."""

    def knows(source):
        code = ast.unparse(ast.Module(nodes(source, ast.BinOp | ast.Call), []))
        scales = any(
            "255" in ast.unparse(node.right) for node in nodes(source, ast.BinOp) if isinstance(node.op, ast.Div)
        )
        return scales or re.search(r"div(ide|_)?\(.*255|(clamp_?|clip)\((.*, )?(0, 1|max=1)\)", code)

    assert [name for name, source in SOURCES.items() if knows(source) and not name.startswith("envs/")] == []


def test_rollouts_stores_and_workers_never_ask_what_an_action_is():
    names = [name for name in SOURCES if name.startswith("workers/")]
    names += [f"evaluation/{stem}.py" for stem in ("rollout", "stepper", "simulator", "episodes", "attacked", "store")]
    assert [name for name in names if re.search(r"Discrete|argmax|action: int|env\.actions\b", SOURCES[name])] == []


@pytest.mark.parametrize(
    "name", ["training/algorithms/dqn.py", "training/algorithms/ppo.py", "attacks/pgd.py", "attacks/apgd.py"]
)
def test_an_algorithm_says_nothing_of_what_makes_it_fast(name):
    assert not re.search(r"graph|\bpack(ed|ing)|FixedBatch|rounding|cuda", SOURCES[name], re.IGNORECASE)


def test_no_two_classes_share_a_name():
    names = Counter(node.name for source in SOURCES.values() for node in nodes(source, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_another_unit_and_range_need_only_another_threat_model():
    threat, obs = ThreatModel(eps_per_unit=1, low=-10, high=torch.inf), torch.tensor([[-9.5, 40.0]])
    ball = threat.ball(obs, threat.radius(2))
    assert ball.steepest_step(obs, torch.tensor([[-0.1, 7.0]]), 3.0).tolist() == [[-10, 42]]
    assert ball.sample(torch.tensor([[0.75, 0.0]])).tolist() == [[-8.5, 38]]


def test_a_built_in_defence_takes_one_line_of_the_table(monkeypatch):
    monkeypatch.setitem(registry.DEFENCES, "twin", registry.DEFENCES["radial"])
    settings = {"eps": 1, "steps": 96, "guard": False, "final_attack": False}
    twin, radial = (rb.train("catch-dqn", robust=name, out=name, **settings) for name in ("twin", "radial"))
    assert twin.sha256 == radial.sha256 != rb.load_model("catch-dqn").sha256
