"""Which seeds serve which purpose, so that no score is taken on games used to make the model."""

import hashlib

# Model selection plays these. They fit in 31 bits because they are also Procgen levels.
SELECTION = range(2_140_000_000, 2_140_100_000)
# Attacks that learn play the last of them, which selection does not reach.
ATTACK_TRAINING = SELECTION[50_000:]
# Evaluation may use any other seed below this range.
TRAINING = range(2**32, 2**62)


def in_31_bits(seed: int) -> int:
    """Many games take no larger seed, so training seeds go to a stretch just below the selection seeds."""
    return 2**30 + seed % 10**9 if seed in TRAINING else seed


def derive(*key: int | str) -> int:
    """A 63-bit seed that depends on `key` alone, on every platform."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") >> 1
