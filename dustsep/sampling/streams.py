"""Make random streams that depend on what is drawn, never on the rank or thread that draws it."""

import hashlib

import numpy as np


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """Return an independent random generator for this seed and these labels.

    The labels name what is drawn, such as (job, chain, block). The same seed and labels always give
    the same numbers.
    """
    name = "/".join(str(label) for label in (seed, *labels))
    entropy = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16])
    return np.random.Generator(np.random.SFC64(entropy))
