"""Atari games in other processes. The emulator holds Python's lock, so threads could not step two at once."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any

from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import RunError
from robustbench_rl.processes import ChildProcess, has_child_processes

MAX_PROCESSES = 16  # one process cannot keep more of them busy


@contextmanager
def open_envs(spec: EnvSpec, count: int, processes: int, here_too: bool = False) -> Iterator[list[Env]]:
    """Open `count` games, spread over up to so many other processes. With `here_too`, this process keeps a share."""
    wanted = (
        min(processes, count - here_too, MAX_PROCESSES) if family(spec.id) == "atari" and has_child_processes() else 0
    )
    with ExitStack() as stack:
        places: list[_EmulatorProcess | None] = [None] if here_too or wanted < 1 else []
        places += [stack.enter_context(closing(_EmulatorProcess())) for _ in range(wanted)]
        yield [
            _RemoteEnv(spec, place) if place else stack.enter_context(closing(make_env(spec)))
            for place in islice(cycle(places), count)
        ]


class _EmulatorProcess:
    """A process that runs games. It answers requests in order, and a request's number is the ticket for its answer."""

    def __init__(self) -> None:
        self._child = ChildProcess(serve)
        self._answers: dict[int, Any] = {}
        self._asked = self._answered = 0

    def ask(self, *request: object) -> int:
        self._child.send((self._asked, *request))
        self._asked += 1
        return self._asked - 1

    def answer(self, ticket: int) -> Any:
        self._read_up_to(ticket)
        return self._answers.pop(ticket)

    def call(self, *request: object) -> Any:
        self._read_up_to(self._asked - 1)  # or a long request and long answers could block both pipes
        return self.answer(self.ask(*request))

    def _read_up_to(self, ticket: int) -> None:
        while self._answered <= ticket:
            try:
                self._answers[self._answered] = self._child.receive()
            except EOFError:
                raise RunError("A process that plays the games died. Run the command again to resume.") from None
            self._answered += 1

    def close(self) -> None:
        self._child.stop()


class _RemoteEnv(Env):
    def __init__(self, spec: EnvSpec, process: _EmulatorProcess) -> None:
        super().__init__(spec)
        info = describe(spec)
        self.actions, self.obs_shape, self.time_limit = info.actions, info.obs_shape, info.time_limit
        self.may_draw = info.may_draw
        self._process, self._number = process, process.ask(None, "make", spec)
        self._pending_ticket: int | None = None

    def reset(self, seed: int) -> Observation:
        return self._process.call(self._number, "reset", seed)

    def step_async(self, action: int) -> None:
        self._pending_ticket = self._process.ask(self._number, "step", action)

    def step(self, action: int) -> Step:
        ticket, self._pending_ticket = self._pending_ticket, None
        return self._process.call(self._number, "step", action) if ticket is None else self._process.answer(ticket)

    def redraw(self, seed: int) -> None:
        self._process.call(self._number, "redraw", seed)

    def snapshot(self) -> Any:
        return self._process.call(self._number, "snapshot")

    def restore(self, snapshot: Any) -> None:
        self._process.call(self._number, "restore", snapshot)


def serve(parent: Connection) -> None:
    """An emulator process's main loop. A game is known by the ticket of the request that made it."""
    envs: dict[int, Env] = {}
    for ticket, number, method, *arguments in iter(parent.recv, None):
        if method == "make":
            envs[ticket] = make_env(*arguments)
        parent.send(None if method == "make" else getattr(envs[number], method)(*arguments))
