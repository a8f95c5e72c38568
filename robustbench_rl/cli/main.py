"""The console scripts: choosing a command, and turning errors into messages and exit codes."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import metadata
from typing import Any, TextIO

from robustbench_rl.cli import evaluating, results, study, training
from robustbench_rl.cli.flags import Parser
from robustbench_rl.errors import RunError, UsageError, unknown
from robustbench_rl.processes import keep_freed_memory

PROGRAM = "robustbench-rl"
# What adds each command's flags, and what runs it. The second's docstring is its help.
COMMANDS = {
    "evaluate": (evaluating.configure_evaluate, evaluating.run_evaluate),
    "certify": (evaluating.configure_certify, evaluating.run_certify),
    "leaderboard": (results.configure_leaderboard, results.run_leaderboard),
    "compare": (results.configure_compare, results.run_compare),
    "watch": (evaluating.configure_watch, evaluating.run_watch),
    "train": (training.configure_train, training.run_train),
    "curriculum": (training.configure_curriculum, training.run_curriculum),
    "study": (study.configure_study, study.run_study),
    "models": (results.configure_models, results.run_models),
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
        print("\n".join(f"  {word:13}{run.__doc__}" for word, (_, run) in COMMANDS.items()))
    elif name == "--version":
        print(metadata.version(PROGRAM))
    elif name in COMMANDS:
        configure, run = COMMANDS[name]
        configure(parser := Parser(f"{PROGRAM} {name}", run.__doc__))
        run(parser.parse(argv[1:]))
    else:
        raise unknown("command", name, COMMANDS)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Notices go to stderr, and a scheduler's SIGTERM saves work as Ctrl-C does."""
    keep_freed_memory()
    out, err = IgnoreBrokenPipe(sys.stdout), IgnoreBrokenPipe(sys.stderr)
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


class IgnoreBrokenPipe:
    """An output stream that discards its text once the reader has gone, as after `| head`, so the command goes on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            self._discard()
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard()

    def _discard(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
