"""Private streams of the global random generators."""

import random
from contextlib import nullcontext

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from robustbench_rl.user_code.generators import GlobalGenerators

DRAWS = {
    "nothing": lambda numpy, python, of_torch: None,
    "uniform": lambda numpy, python, of_torch: numpy.random_sample(),
    "normal": lambda numpy, python, of_torch: numpy.standard_normal(),
    "a whole turn": lambda numpy, python, of_torch: numpy.random_sample(312).sum(),
    "two uniforms anew": lambda numpy, python, of_torch: numpy.seed(0) or numpy.random_sample(2).sum(),
    "a normal anew": lambda numpy, python, of_torch: numpy.seed(0) or numpy.standard_normal(),  # from the same words
    "python": lambda numpy, python, of_torch: python.gauss(0, 1),
    "torch": lambda numpy, python, of_torch: torch.rand((), generator=of_torch).item(),
}


@example([(1, "two uniforms anew", False), (1, "a normal anew", False), (1, "normal", False)])
@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(list(DRAWS)), st.booleans()), max_size=30))
def test_each_stream_goes_on_as_if_it_were_alone(turns):
    """Stream 0 is the one outside."""
    alone = [
        (np.random.RandomState(seed), random.Random(seed), torch.Generator().manual_seed(seed)) for seed in range(3)
    ]
    streams, shared = [GlobalGenerators(seed) for seed in range(3)], (np.random, random, torch.default_generator)
    with streams[0].in_use():
        for at, name, from_a_snapshot in turns:
            if at and from_a_snapshot:
                streams[at] = GlobalGenerators.restored(streams[at].snapshot())
            with streams[at].in_use() if at else nullcontext():
                assert DRAWS[name](*shared) == DRAWS[name](*alone[at])


def test_taking_the_spare_normal_number_counts_as_a_draw():
    stream = GlobalGenerators(0)
    with stream.in_use():
        np.random.standard_normal()
    before = stream.snapshot()
    with stream.in_use():
        pass
    assert stream.snapshot() == before
    with stream.in_use():
        np.random.standard_normal()
    assert stream.snapshot() != before
