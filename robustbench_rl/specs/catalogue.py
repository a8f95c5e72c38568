"""The tables of our attacks, threats and defences. The help texts and the leaderboard's page are made from them."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from robustbench_rl.eps import DEFAULT_GRID, EpsRule
from robustbench_rl.errors import unknown

LINF, NO_DEFENCE = "linf", "none"


class Entry(NamedTuple):
    place: str  # module:name in this package, of a class or an instance. It is imported only when it is used.
    help: str
    black_box: bool = False  # an attack that uses no gradients
    on_return: bool = False  # an attack that goes after the return, and not after each step's action
    worst_case: Literal["attack", "bounds"] | None = None  # where a defence gets it from
    learner: str | None = None  # a defence that needs no rewards has its own learner, in place of the agent's
    eps: EpsRule = EpsRule("")  # of a threat
    in_play: bool = False  # a threat that no stored observation can show, so that training meets it only in its games

    def make(self, settings: object = None) -> Any:
        """A dataclass gets each of its fields that `settings` has."""
        found = resolve_name(f"robustbench_rl.{self.place}")
        names = [name for name in getattr(found, "__dataclass_fields__", ()) if hasattr(settings, name)]
        return found(**{name: getattr(settings, name) for name in names}) if isinstance(found, type) else found


_SHARES, _PIXELS = (0.1, 0.25, 0.5), (1, 2, 4)
THREATS = {
    LINF: Entry(
        "threats.linf:Linf",
        "Each value of every observation may move by up to eps.",
        eps=EpsRule(None, 255, DEFAULT_GRID),
    ),
    "l2": Entry(
        "threats.l2:L2",
        "The change to each observation may have a Euclidean length of up to eps.",
        eps=EpsRule(usual=(50, 100, 255)),
    ),
    "l2-episode": Entry(
        "threats.l2:L2Episode",
        "All the changes of an episode together may have a Euclidean length of up to eps.",
        eps=EpsRule(usual=(100, 255, 500)),
    ),
    "l0": Entry(
        "threats.l0:L0",
        "Up to eps pixels or entries of each observation may take any valid value.",
        eps=EpsRule("pixels or entries", 10_000, _PIXELS, whole=True),
    ),
    "action": Entry(
        "threats.actions:ActionChange",
        "Each entry of a box action may move by eps of its range. "
        "A discrete action may be replaced at a share eps of the steps.",
        eps=EpsRule("shares of the steps, or of a box action's range", 1, (0.05, 0.1, 0.2)),
        in_play=True,
    ),
    "delay": Entry(
        "threats.delay:Delay",
        "Each observation may be late by up to eps steps.",
        eps=EpsRule("steps", 100, (1, 2, 4), whole=True),
        in_play=True,
    ),
    "noise": Entry(
        "threats.corruptions:Noise",
        "Gaussian noise of deviation eps is added to each observation.",
        eps=EpsRule(None, 255, (5, 10, 20), (0.05, 0.1, 0.2)),
    ),
    "brightness": Entry(
        "threats.corruptions:Brightness",
        "Each image may be brighter or darker by up to eps.",
        eps=EpsRule(None, 255, (10, 20, 40), (10, 20, 40)),
    ),
    "blur": Entry(
        "threats.corruptions:Blur",
        "Each image may be blurred by a Gaussian with a deviation of up to eps pixels.",
        eps=EpsRule("pixels", 16, (0.5, 1, 2)),
    ),
    "shift": Entry(
        "threats.corruptions:Shift",
        "Each image may be moved by up to eps pixels, across and down.",
        eps=EpsRule("pixels", 64, _PIXELS, whole=True),
    ),
    "rotation": Entry(
        "threats.corruptions:Rotation",
        "Each image may be turned by up to eps degrees.",
        eps=EpsRule("degrees", 180, (1, 2, 5)),
    ),
    "mass": Entry(
        "threats.physics:Mass",
        "A robot's masses may differ by up to eps of their values, for a whole episode.",
        eps=EpsRule("shares of the masses", 0.9, _SHARES),
        in_play=True,
    ),
    "friction": Entry(
        "threats.physics:Friction",
        "A robot's sliding friction may differ by up to eps of its value, for a whole episode.",
        eps=EpsRule("shares of the friction", 0.9, _SHARES),
        in_play=True,
    ),
}
CORRUPTIONS = "corruptions"  # stands for those of these threats that fit the game
CORRUPTION_THREATS = ("noise", "brightness", "blur", "shift", "rotation", "mass", "friction")

ATTACKS = {
    "fgsm": Entry("attacks.pgd:FGSM", "One gradient step that tries to change the action."),
    "pgd": Entry("attacks.pgd:PGD_30", "Thirty gradient steps that try to change the action."),
    "ri-fgsm": Entry("attacks.pgd:RI_FGSM", "One gradient step from a random start."),
    "ri-fgsm-multi": Entry("attacks.pgd:RI_FGSM_MULTI", "Up to 1000 tries of ri-fgsm, until one changes the action."),
    "ri-fgsm-multi-t": Entry(
        "attacks.pgd:RI_FGSM_MULTI_T", "Of 1000 tries of ri-fgsm, the one whose action the agent rates lowest."
    ),
    "random": Entry(
        "attacks.noise:RandomChoice", "A random choice within the threat: the average case.", black_box=True
    ),
    "apgd-ce": Entry("attacks.apgd:APGD_CE", "Gradient steps of an adaptive size, against the action's probability."),
    "apgd-margin": Entry("attacks.apgd:APGD_MARGIN", "Gradient steps of an adaptive size, against the action's lead."),
    "apgd-t": Entry(
        "attacks.apgd:APGD_T", "Adaptive gradient steps towards each rival action. The lowest rated counts."
    ),
    "minbest": Entry("attacks.apgd:MIN_BEST", "Gradient steps that lower the probability of the agent's own action."),
    "minq": Entry("attacks.apgd:MIN_Q", "Gradient steps towards the actions that the agent rates lowest."),
    "square": Entry(
        "attacks.square:Square", "Random patches, kept if they help. It needs no gradients.", black_box=True
    ),
    "effect": Entry(
        "attacks.steering:Steer", "Gradient steps towards any action that does something else in the game."
    ),
    "lookahead": Entry(
        "attacks.lookahead:Lookahead",
        "Steers the agent in copies of the game, and keeps the most harmful way.",
        on_return=True,
    ),
    "rollout": Entry(
        "attacks.rollout:Rollout",
        "Steers the agent in copies of the game, and keeps the way after which it earns least and latest.",
        on_return=True,
    ),
    "mad": Entry("attacks.mad:MAD", "Gradient steps that move the action as far as possible."),
    "shove": Entry("attacks.shove:Shove", "Moves a box action in a random direction, which it holds for 32 steps."),
    "critic": Entry(
        "attacks.critic:CriticAttack", "Gradient steps towards what the agent's own value function rates lowest."
    ),
    "director": Entry(
        "attacks.director.attack:Director", "Learns on other seeds which pushes lower the return.", on_return=True
    ),
    "beam": Entry(
        "attacks.beam.attack:Beam",
        "Pushes many copies of each episode in different ways, and plays the pushes that did the most harm.",
        on_return=True,
    ),
    "transfer": Entry(
        "attacks.transfer:Transfer", "The steps of pgd, on the gradients of another agent: transfer:source=MODEL."
    ),
    "universal": Entry(
        "attacks.universal:Universal", "One perturbation for all steps, learnt on other seeds.", on_return=True
    ),
    "greedy": Entry(
        "attacks.choosing:Greedy",
        "For corruptions, delays and actions: at each step, the choice whose action the agent rates lowest.",
    ),
    "fixed": Entry(
        "attacks.fixed:Fixed",
        "For corruptions, delays and physics: the setting that did most harm on other seeds, held throughout.",
        on_return=True,
    ),
}

DEFENCES = {
    "at": Entry("training.defences.adversarial:Adversarial", "Trains on adversarial examples.", worst_case="attack"),
    "radial": Entry("training.defences.radial:Radial", "Trains on interval bounds.", worst_case="bounds"),
    "sa": Entry(
        "training.defences.sa:StateAdversarial",
        "Bounds how far an attack can move the policy (SA-DQN, SA-PPO).",
        worst_case="bounds",
    ),
    "car": Entry("training.defences.car:Car", "Lowers the batch's largest error under attack (CAR-DQN, CAR-PPO)."),
    "wocar": Entry(
        "training.defences.wocar:Wocar", "Learns the return under the worst attack, and raises it.", worst_case="bounds"
    ),
    "atla": Entry("training.defences.atla:Atla", "Plays against an adversary that learns beside it."),
    "mtl-ibp": Entry("training.defences.mtl_ibp:MtlIbp", "Mixes the losses of at and radial.", worst_case="bounds"),
    "distill": Entry(
        "training.defences.distill:Distill",
        "Teaches a student the parent's actions, under bounds.",
        worst_case="bounds",
        learner="distill",
    ),
}


def help_for(table: Mapping[str, Entry]) -> str:
    return " ".join(f"{name}: {entry.help}" for name, entry in table.items())


def known_defence(name: str) -> str:
    if name.endswith(")"):  # how a defence of the user's own is recorded: Mine(weight=2)
        return name
    if name.lower() not in (NO_DEFENCE, *DEFENCES):
        raise unknown("robust loss", name, DEFENCES, f"Choose {', '.join(DEFENCES)} or file.py:Defence.")
    return name.lower()


def dedicated_learner(name: object) -> str | None:
    return DEFENCES[name].learner if isinstance(name, str) and name in DEFENCES else None


def adds_to_standard_loss(name: object) -> bool:
    """Whether the agent's own learner trains with it. Only then is there an anchor, pacing or a guard."""
    return name != NO_DEFENCE and not dedicated_learner(name)


def worst_case_from(name: str) -> str | None:
    """Whether a defence uses an attack or bounds. None for one that may use either."""
    return DEFENCES[name].worst_case if name in DEFENCES else None
