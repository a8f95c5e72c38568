"""The console scripts: choosing a command, and turning errors into messages and exit codes."""

import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import metadata

from robustbench_rl.accel.allocator import keep_freed_memory
from robustbench_rl.cli import certify, compare, curriculum, evaluate, leaderboard, models, train, watch
from robustbench_rl.cli.flags import Parser
from robustbench_rl.cli.output import OutlivingItsReader
from robustbench_rl.errors import RunError, UsageError, unknown

PROGRAM = "robustbench-rl"
COMMANDS = {
    "evaluate": evaluate,
    "certify": certify,
    "leaderboard": leaderboard,
    "compare": compare,
    "watch": watch,
    "train": train,
    "curriculum": curriculum,
    "models": models,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done, 1 a run that could not go on, 2 a user's mistake, 130 interrupted."""
    with _as_a_command():
        try:
            _dispatch(list(sys.argv[1:] if argv is None else argv))
        except (UsageError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            print("\nStopped. Finished work is saved; run the same command to go on.", file=sys.stderr)
            return 130
    return 0


def evaluate_main() -> int:
    return main(["evaluate", *sys.argv[1:]])


def _dispatch(argv: list[str]) -> None:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        print(f"usage: {PROGRAM} COMMAND [--help]\n")
        print("\n".join(f"  {word:13}{command.__doc__}" for word, command in COMMANDS.items()))
    elif name == "--version":
        print(metadata.version(PROGRAM))
    elif name in COMMANDS:
        parser = Parser(f"{PROGRAM} {name}", COMMANDS[name].__doc__)
        COMMANDS[name].configure(parser)
        COMMANDS[name].run(parser.parse(argv[1:]))
    else:
        raise unknown("command", name, COMMANDS)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Notices go to stderr, and a scheduler's SIGTERM saves work as Ctrl-C does."""
    keep_freed_memory()
    out, err = OutlivingItsReader(sys.stdout), OutlivingItsReader(sys.stderr)
    log, handler = logging.getLogger("robustbench_rl"), logging.StreamHandler(err)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.flush()
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
