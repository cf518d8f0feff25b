"""`python -m afdep_jax.launch -n N script.py [args]` runs a script with one process for each rank."""

import os

from afdep_jax import _native


def visible_gpus() -> list[str]:
    """The names of the GPUs that the launcher would use. With none, it uses the CPU. Does not initialise JAX."""
    if os.environ.get("JAX_PLATFORMS", "").partition(",")[0] == "cpu" or _native.why_no_cuda():
        return []
    cuda = _native.cuda()
    return [cuda.device_info(device)[0] for device in range(cuda.device_count())]
