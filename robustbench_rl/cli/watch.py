"""Write a GIF of one attacked episode: the true frame, the attacked frame and the perturbation."""

from pathlib import Path

from robustbench_rl.agents.options import ActOptions
from robustbench_rl.cli.flags import Arguments, Parser
from robustbench_rl.evaluation.settings import WatchSettings
from robustbench_rl.zoo.options import LoadOptions


def configure(parser: Parser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="One model, as for evaluate.")
    parser.add_argument("--attack", default="pgd", metavar="A", help="One attack. Default: pgd.")
    parser.add_argument("--eps", metavar="X", help="See --eps-unit. Default: the card's own, or 10.")
    parser.add_argument("--out", type=Path, default=Path("watch.gif"), metavar="FILE", help="Default: watch.gif.")
    parser.add_record("loading models", LoadOptions)
    parser.add_record("ways to act", ActOptions)
    parser.add_record("playing", WatchSettings, without=["episodes", "workers", "cluster", "cache", "skip_certified"])


def run(arguments: Arguments) -> None:
    from robustbench_rl.api import watch

    episode = watch(**arguments)
    end = "was cut off after" if episode.truncated else "lasted"
    print(f"Wrote {arguments['out']}. The episode {end} {episode.length} steps, with a return of {episode.total:g}.")
