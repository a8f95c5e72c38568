"""Environment ids: their families, their spelling, and which of them are the same game."""

import re
from functools import cache

from robustbench_rl.errors import UsageError, unknown
from robustbench_rl.user_code.imports import is_reference, portable

BUILTIN_GAMES = ("Catch", "PushBlock", "PushBlock:extras")
BCL_ATARI_GAMES = ("Pong", "Freeway", "BankHeist", "RoadRunner")
PROCGEN_GAMES = (
    "bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot",
    "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot",
)  # fmt: skip
# Gymnasium no longer makes these. We do, on today's MuJoCo.
OLD_ROBOTS = tuple(f"{robot}-v{n}" for robot in ("Hopper", "Walker2d", "HalfCheetah", "Ant") for n in (2, 3))
_ATARI_ID = re.compile(r"(\w+)NoFrameskip-v4|ALE/(\w+)-v5")


def is_factory_id(env_id: str) -> bool:
    """Whether a function of the user's makes the game: `file.py:make`, or `<make>` for one without a file."""
    ours = env_id.lower().startswith(("procgen:", "pushblock:"))
    return env_id.startswith("<") or (is_reference(env_id) and not ours)


def family(env_id: str) -> str:
    """`atari`, `procgen`, `gymnasium`, or the lower-case name of one of our own games."""
    if env_id in BUILTIN_GAMES:
        return env_id.lower().split(":")[0]
    if env_id.startswith("procgen:"):
        return "procgen"
    return "atari" if _ATARI_ID.fullmatch(env_id) else "gymnasium"


def game(env_id: str) -> str:
    """The game in lower case, whatever the variant: sticky actions or not, easy or hard, v0 or v1."""
    if match := _ATARI_ID.fullmatch(env_id):
        return (match[1] or match[2]).lower()
    return env_id.split(":")[1] if family(env_id) == "procgen" else re.sub(r"-v\d+$", "", env_id.lower())


def atari_rom(env_id: str) -> str:
    return _roms()[game(env_id)]


@cache
def _roms() -> dict[str, str]:
    import ale_py  # noqa: F401  (registers the games)
    import gymnasium

    return {game(id_): spec.kwargs["game"] for id_, spec in gymnasium.registry.items() if "ALE/" in id_}


@cache
def _spellings() -> dict[str, str]:
    """Our ids, by each lower-case way to write them."""
    import gymnasium

    spellings = {name.lower(): name for name in (*BUILTIN_GAMES, *OLD_ROBOTS)}
    for name in PROCGEN_GAMES:
        easy = f"procgen:{name}"
        spellings |= {name: easy, easy: easy, f"{easy}:easy": easy, f"{easy}:hard": f"{easy}:hard"}
    for name, rom in _roms().items():
        title = rom.title().replace("_", "")
        plain, sticky = f"{title}NoFrameskip-v4", f"ALE/{title}-v5"
        spellings |= {name: plain, plain.lower(): plain, sticky.lower(): sticky}
    others = (id_ for id_, spec in gymnasium.registry.items() if "ale_py" not in str(spec.entry_point))
    return {id_.lower(): id_ for id_ in others} | spellings


def canonical(env_id: str) -> str:
    """The one spelling of an id that result files use. Letter case does not matter."""
    import gymnasium

    env_id = re.sub(r"(?i)^ale_py:", "", env_id.strip())  # Gymnasium's way to import the module first
    if ours := re.fullmatch(r"(?i)robustbench_rl/(?:(catch|pushblock)-v0|(.+))", env_id):  # see gym_ids.py
        env_id = ours[1] or ours[2]
    if is_factory_id(env_id):
        return env_id if env_id.startswith("<") else portable(env_id)
    if found := _spellings().get(env_id.lower()):
        return found
    if registered := gymnasium.registry.get(env_id):
        if "ale_py" not in str(registered.entry_point):
            return env_id
        plain = _spellings()[registered.kwargs["game"].replace("_", "")]
        raise UsageError(f"{env_id} skips frames in its own way. Use {plain} or its ALE/...-v5 id.")
    if re.fullmatch(r"[\w.]+:.+-v\d+", env_id):  # Gymnasium imports the module, which registers the id
        return env_id
    raise unknown(
        "environment",
        env_id,
        sorted(set(_spellings().values())),
        "Ids look like PongNoFrameskip-v4, ALE/Pong-v5, procgen:fruitbot, Catch, PushBlock, CartPole-v1 or "
        "file.py:factory.",
    )
