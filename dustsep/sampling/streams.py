"""Random streams that depend on what is drawn, never on the rank or thread that draws it."""

import hashlib

import numpy as np


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """An independent generator for each seed and list of labels, such as (job, chain, block)."""
    name = "/".join(str(label) for label in (seed, *labels))
    entropy = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16])
    return np.random.Generator(np.random.SFC64(entropy))
