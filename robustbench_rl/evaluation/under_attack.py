"""The methods that play clean, or under an attack."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from robustbench_rl.agents.policy import builtin_network
from robustbench_rl.attacks.base import AnyAttack, Attack
from robustbench_rl.attacks.episode import EpisodeAttack, has_training
from robustbench_rl.bounds.certifier import Certifier, require_sound
from robustbench_rl.devices import has_fast_bfloat16
from robustbench_rl.envs.registry import describe
from robustbench_rl.errors import UnsupportedError, UsageError
from robustbench_rl.evaluation.probes import gradient_flags, has_converged
from robustbench_rl.play.episodes import EpisodeResult, InPlay
from robustbench_rl.play.jobs import Job, Learned, Method
from robustbench_rl.play.loop import AttackedActor, Recorder
from robustbench_rl.play.rollout import roll_out
from robustbench_rl.play.simulator import JobSimulator
from robustbench_rl.results.schema import CLEAN, NO_GRADIENTS, NOT_CONVERGED
from robustbench_rl.spaces.observations import ObservationRange
from robustbench_rl.specs.catalogue import LINF
from robustbench_rl.threats.base import Norm, Threat
from robustbench_rl.threats.linf import Linf
from robustbench_rl.user_code.imports import is_users_module, user_code

# Below this, PGD's steps are far finer than bfloat16 can hold, so `auto` searches in float32.
MIN_BFLOAT16_RADIUS = ObservationRange().radius(4)
_DETACHED = ("require grad", "requires grad", "not have been used in the graph")  # in PyTorch's errors
_SEEDS_PER_PROBE = 8


def under_attack(label: str, attack: AnyAttack, **settings: Any) -> "UnderAttack":
    if isinstance(attack, EpisodeAttack):
        return UnderEpisodeAttack(label, attack=attack, **settings)
    return UnderAttack(label, attack, **settings)


@dataclass(frozen=True)
class UnderAttack(Method):
    label: str = CLEAN
    attack: AnyAttack | None = None
    precision: str = "auto"
    skip_certified: bool = True
    whole_pixels: bool = False
    recorder: Recorder | None = None
    attack_seed: int = 0
    threat: Threat = field(default_factory=Linf)
    threat_label: str = LINF
    probes: bool = False  # whether it looks for signs that the attack has not converged

    @property
    def cost(self) -> float:
        return self.attack.cost if self.attack else 0.0

    @property
    def deterministic(self) -> bool:
        varies = self.threat.varies_between_steps("discrete")
        return isinstance(self.attack, Attack) and self.attack.deterministic and not varies

    @property
    def plays_clean(self) -> bool:
        return self.attack is None

    @property
    def uses_gradients(self) -> bool:
        return bool(self.attack and self.attack.needs_gradients and isinstance(self.threat, Norm))

    def check(self, job: Job) -> None:
        if self.attack and (why := self._refusal(self.attack, job)):
            raise UnsupportedError(why)
        if self.uses_gradients:
            runner = job.runner()
            obs = runner.sample.clone().requires_grad_()
            try:
                with torch.enable_grad():
                    torch.autograd.grad(runner.calls.scores(obs, runner.initial_state(len(obs))).sum(), obs)
            except RuntimeError as error:
                cause = f"PyTorch cannot compute them: {str(error).rstrip('.')}. Mend that"
                if any(sign in str(error) for sign in _DETACHED):
                    cause = (
                        "none flows from the scores to the input. Look for detach(), no_grad() or NumPy in the policy"
                    )
                raise UnsupportedError(f"It needs gradients, and {cause}, or use --attack square.") from error

    def _refusal(self, attack: AnyAttack, job: Job) -> str | None:
        env = describe(job.model.env)
        if why := self.threat.misfit(env):
            return f"The threat {self.threat_label} does not fit. {why}"
        if env.action_space.name not in attack.spaces:
            has = f"{env.spec.id} has {env.action_space.name} ones"
            return f"It needs {' or '.join(attack.spaces)} actions, and {has}. Use --attack standard."
        if not attack._works_under(self.threat, env.action_space.name):
            return f"It does not work under the threat {self.threat_label}. Use --attack standard."
        return attack.refusal(job.model.policy, env)

    def precision_used(self, job: Job, fast_bfloat16: bool) -> str | None:
        if self.attack is None:
            return None
        network = builtin_network(job.model.policy)
        if not (self.uses_gradients and network) or network.log_std is not None:
            return "fp32"
        # On a CPU, bfloat16's single batch size costs a small network more than its arithmetic saves.
        large_enough = job.device.type != "cpu" or network.architecture.is_large
        worthwhile = fast_bfloat16 and large_enough and self._suits_bfloat16(job)
        return self.precision if self.precision != "auto" else "bf16" if worthwhile else "fp32"

    def in_precision(self, precision: str) -> Method:
        return replace(self, precision=precision)

    def batch_key(self, job: Job) -> Hashable:
        if not self.threat.mixes_eps:
            return job.eps
        return self._suits_bfloat16(job) if self.precision == "auto" else self.precision

    def _suits_bfloat16(self, job: Job) -> bool:
        threat, values = self.threat.on(job.model.env), math.prod(describe(job.model.env).obs_shape)
        return isinstance(threat, Norm) and threat.usual_change(job.eps, values) >= MIN_BFLOAT16_RADIUS

    def actor(self, job: Job) -> AttackedActor:
        """An episode attack brings its step attacks later."""
        reduced = self.precision_used(job, has_fast_bfloat16(job.device)) == "bf16"
        if isinstance(self.threat, Norm) and not self.threat.fits_graphs:
            job = replace(job, graphs=False)
        runner, certifier = job.runner(torch.bfloat16 if reduced else torch.float32), None
        runner.searches, threat = self.uses_gradients, self.threat.on(job.model.env, self.whole_pixels)
        threat.typical_steps = job.typical_steps
        if self.attack and self.skip_certified and threat.has_bounds and isinstance(threat, Norm):
            with suppress(UnsupportedError):
                candidate = Certifier(runner)
                if not builtin_network(runner.policy):
                    require_sound(candidate.bounds, runner, job.model.env, threat, job.grid)
                certifier = candidate
        attack = self.attack if isinstance(self.attack, Attack) else None
        return AttackedActor(runner, job.model.env, threat, attack, certifier, self.attack_seed, recorder=self.recorder)

    def play(self, job: Job) -> Iterator[EpisodeResult | InPlay]:
        actor, flags = self.actor(job), dict.fromkeys(job.grid, "")
        if self.uses_gradients:
            flags = gradient_flags(actor.runner, job.model.env, actor.threat, job.grid)
        elif self.attack and is_users_module(type(self.attack).__module__):
            flags = dict.fromkeys(job.grid, NO_GRADIENTS)
        if self.probes:
            with suppress(torch.OutOfMemoryError):  # not even one row fits, which the episodes will report
                flags |= {eps: f"{flags[eps]} {NOT_CONVERGED}" for eps in job.grid if not has_converged(actor, eps)}
        others_draw = self.threat.disturbs or not job.model.policy.deterministic
        for event in self._play(job, actor):
            if isinstance(event, EpisodeResult):
                touched = event.touched if actor.is_rationed else None
                yield replace(event, flags=flags[event.eps], chance=event.chance or others_draw, touched=touched)
            else:
                yield event

    def _play(self, job: Job, actor: AttackedActor) -> Iterator[EpisodeResult | InPlay]:
        return roll_out(job, actor)

    def extra_columns(self, result: EpisodeResult) -> dict[str, Any]:
        return {
            "clipped": result.clipped or None,
            "chance": result.chance,
            "probe_return": result.probe_total,
            "touched": result.touched,
        }


@dataclass(frozen=True, kw_only=True)
class UnderEpisodeAttack(UnderAttack):
    attack: EpisodeAttack

    @property
    def plans(self) -> bool:
        return True

    @property
    def has_training(self) -> bool:
        return has_training(self.attack)

    def could_foresee(self, job: Job) -> bool:
        return self.attack.needs_copies and job.is_seen_to_draw

    def batch_key(self, job: Job) -> Hashable:
        return job.eps if self.has_training else super().batch_key(job)

    def train(self, job: Job) -> Iterator[Learned]:
        with (
            closing(JobSimulator(job, self.attack, self.actor(job))) as simulator,
            user_code(f"The attack {self.label}"),
        ):
            for learned in self.attack.train(simulator):
                simulator.learned = _copied(learned, self.label)
                yield simulator.learned

    def _play(self, job: Job, actor: AttackedActor) -> Iterator[EpisodeResult | InPlay]:
        job = job.trained()
        probes = self._probed_returns(job, actor)
        with closing(JobSimulator(job, self.attack, actor)) as simulator:
            for event in simulator.score():
                yield (
                    replace(event, probe_total=probes.get((event.eps, event.seed)))
                    if isinstance(event, EpisodeResult)
                    else event
                )

    def _probed_returns(self, job: Job, actor: AttackedActor) -> dict[tuple[float, int], float]:
        """The returns of a few of the job's episodes under the attack with more effort, by eps and seed."""
        seeds, stronger = [seed for seed in job.seeds if seed % _SEEDS_PER_PROBE == 0], self.attack._with_more_effort()
        if not (self.probes and seeds and stronger):
            return {}
        with closing(JobSimulator(replace(job, seeds=seeds), stronger, actor)) as simulator:
            return {(each.eps, each.seed): each.total for each in simulator.score() if isinstance(each, EpisodeResult)}


def _copied(learned: object, label: str) -> Learned:
    if not isinstance(learned, Mapping) or not all(type(k) is str and torch.is_tensor(v) for k, v in learned.items()):
        raise UsageError(f"{label}: train() must yield a dict from names to tensors.")
    return {name: value.detach().cpu().clone() for name, value in learned.items()}
