"""The device, its precision and its memory."""

from lrsearch.training.device.assertions import is_device_lost, last_branch_on
from lrsearch.training.device.memory import (
    MemoryPlan,
    free_bytes,
    is_out_of_memory,
    release_memory,
    wait_for,
)
from lrsearch.training.device.runtime import (
    RuntimeOptions,
    choose_device,
    configured,
    device_for,
    threads_for,
)
