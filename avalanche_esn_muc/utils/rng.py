"""Random number generation that depends on a key only, and not on earlier calls."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import get_worker_info


@contextmanager
def fork_seeded_rng(*key: int | str) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch from `key` within the context, then restore their states."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A forked loader worker inherits CUDA's generators, but must not access them.
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    torch_states = [generator.get_state() for generator in generators]
    mps_state = torch.mps.get_rng_state() if torch.mps.is_available() and get_worker_info() is None else None
    random.seed(repr(key))
    np.random.seed(random.getrandbits(32))
    for generator in generators:
        generator.manual_seed(random.getrandbits(63))
    if mps_state is not None:
        torch.mps.manual_seed(random.getrandbits(63))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)
