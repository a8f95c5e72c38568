"""What the page's words mean, for a reader who has never met them."""

from robustbench_rl.leaderboard.checks import FLAGS

_COLUMNS = {
    "rank": "The place among agents that met the same attacks on the same seeds. A range means that their 95% "
    "intervals overlap, so any place in it is possible.",
    "clean": "The mean return without an attack, ± its standard error. The return is the game's score for an episode.",
    "worst": "The lowest mean return under any attack that was run at this eps or below, ± its standard error. "
    "A stronger attack may score lower.",
    "blind": "The mean return of the best player that ignores the game: random actions, or one action held throughout. "
    "An agent at or below it has lost all its skill.",
    "certificate": "What bounds on the network prove about every attack within eps. A bound is a return that no "
    "attack can lower on these episodes. A percentage is the share of steps at which none can change the action. "
    "An estimate proves nothing.",
    "eps": "The most that the attacker may change each number that the agent sees, at every step. "
    "On pixels, which run from 0 to 255, eps 10 is 10 levels of brightness.",
    "episodes": "How many were played. Several numbers are those of the line's figures, from left to right.",
    "distinct": "How many different games those episodes were. Some games have few starts.",
    "mean": "The mean return.",
    "95% interval": "Where the mean of endless episodes probably lies. It allows for a rare failure that these "
    "episodes did not meet. For a group it also covers the differences between training seeds.",
    "eps reached": "The agent's training fell short, and ended at this eps. Its card says why.",
    "IQM": "The interquartile mean: that of the middle half of the returns, or of a group's runs.",
    "kept": "The share that remains of the clean return's lead over a random player.",
    "AUC": "The mean return over all eps from 0 to this one, under this attack.",
    "flip rate": "The share of steps at which the attack changed the action. A box action counts as changed once an "
    "entry has moved by a twentieth of its range.",
    "strongest": "The attack that gave the lowest mean.",
    "flags": "Automatic reasons to doubt a figure. Select one to see its meaning.",
    "group": "Several training runs of one method.",
    "runs": "How many training runs the figure rests on. Across games, the fewest on any game.",
    "score": "The mean over the games of the return, scaled so that blind play is 0 and the best clean return on this "
    "page is 1.",
}
_ATTACKS = {
    "none": "No attack.",
    "standard": "The benchmark's own figure: the lowest mean of its strongest attacks, which go after the return.",
    "bcl": "The lowest mean of the four attacks in the BCL paper (Wu and Vorobeychik, 2022).",
    "fgsm": "One gradient step that tries to change the action.",
    "pgd": "Thirty gradient steps that try to change the action.",
    "ri-fgsm": "One gradient step from a random start.",
    "ri-fgsm-multi": "Up to 1000 such steps from random starts, until one changes the action.",
    "ri-fgsm-multi-t": "Of 1000 such steps from random starts, the one whose action the agent rates lowest.",
    "apgd-ce": "Gradient steps of an adaptive size, against the action's probability.",
    "apgd-margin": "Gradient steps of an adaptive size, against the action's lead.",
    "apgd-t": "Gradient steps of an adaptive size towards each rival action. The lowest rated one counts.",
    "minbest": "Gradient steps that lower the probability of the agent's own action.",
    "minq": "Gradient steps towards the actions that the agent rates lowest.",
    "random": "Uniform noise.",
    "square": "Random patches, kept if they help. It needs no gradients, so it works where a defence hides them.",
    "effect": "Gradient steps towards any action that does something else in the game.",
    "lookahead": "Tries several ways of steering the agent in a copy of the game, and keeps the most harmful.",
    "mad": "Gradient steps that move the action as far as possible.",
    "critic": "Gradient steps towards what the agent's own value function rates lowest.",
    "director": "Learns, on other seeds, which way to push the action so as to lower the return.",
    "certification-rate": "The share of clean steps at which no attack can change the action.",
    "greedy-worst-case": "The return when the lowest rated action that bounds allow is taken at each step.",
    "absolute-worst-case": "The lowest return over all the sequences of actions that bounds allow.",
}
_ADVERSARY = "An adversary that the agent's authors trained against it."

TERMS = (
    _COLUMNS | _ATTACKS | {"adversary": _ADVERSARY} | {flag: text[0].upper() + text[1:] for flag, text in FLAGS.items()}
)


def term_in(text: str) -> str | None:
    """The term that explains a heading, an attack or a flag."""
    if text.endswith("-adversary"):
        return "adversary"
    return next((term for term in (text, text.split(":")[0], text.split(" ")[0]) if term in TERMS), None)
