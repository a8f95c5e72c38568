"""Atari games in helper processes. The emulator holds Python's lock, so threads could not step two at once."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice
from typing import Any

from robustbench_rl.children import Child, Parent, messages
from robustbench_rl.envs.base import Env, EnvSpec, Observation, Step
from robustbench_rl.envs.names import family
from robustbench_rl.envs.registry import describe, make_env
from robustbench_rl.errors import RunError

MAX_HELPERS = 16  # one process cannot keep more of them busy


@contextmanager
def open_envs(spec: EnvSpec, count: int, helpers: int, here_too: bool = False) -> Iterator[list[Env]]:
    """`count` games, dealt out to up to `helpers` processes. With `here_too`, this process keeps a share."""
    wanted = min(helpers, count - here_too, MAX_HELPERS) if family(spec.id) == "atari" else 0
    with ExitStack() as stack:
        places: list[_Helper | None] = [None] if here_too or wanted < 1 else []
        places += [stack.enter_context(closing(_Helper())) for _ in range(wanted)]
        yield [
            _Helped(spec, place) if place else stack.enter_context(closing(make_env(spec)))
            for place in islice(cycle(places), count)
        ]


class _Helper:
    """It answers requests in order. A request's number is the ticket for its answer."""

    def __init__(self) -> None:
        self._child = Child(__name__, "serve()")
        self._replies, self._answers = messages(self._child.output), dict[int, Any]()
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
                self._answers[self._answered] = next(self._replies)
            except StopIteration:
                raise RunError("A process that plays the games died. Run the command again to resume.") from None
            self._answered += 1

    def close(self) -> None:
        self._child.stop()
        self._child.output.close()


class _Helped(Env):
    def __init__(self, spec: EnvSpec, helper: _Helper) -> None:
        super().__init__(spec)
        info = describe(spec)
        self.actions, self.obs_shape, self.max_steps = info.actions, info.obs_shape, info.max_steps
        self._helper, self._number = helper, helper.ask(None, "make", spec)
        self._announced: int | None = None

    def reset(self, seed: int) -> Observation:
        return self._helper.call(self._number, "reset", seed)

    def announce(self, action: int) -> None:
        self._announced = self._helper.ask(self._number, "step", action)

    def step(self, action: int) -> Step:
        ticket, self._announced = self._announced, None
        return self._helper.call(self._number, "step", action) if ticket is None else self._helper.answer(ticket)

    def snapshot(self) -> Any:
        return self._helper.call(self._number, "snapshot")

    def restore(self, snapshot: Any) -> None:
        self._helper.call(self._number, "restore", snapshot)


def serve() -> None:
    """A helper's main loop. A game is known by the ticket of the request that made it."""
    parent, envs = Parent(), dict[int, Env]()
    for ticket, number, method, *arguments in messages(sys.stdin.buffer):
        if method == "make":
            envs[ticket] = make_env(*arguments)
        parent.send(None if method == "make" else getattr(envs[number], method)(*arguments))
