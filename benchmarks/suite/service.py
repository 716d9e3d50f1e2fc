"""What it costs to run as a paid service: keys, three quotas, and marked outputs."""

from typing import Any

from benchmarks.suite.arena import Arena, ratio, spread
from benchmarks.suite.setting import Setting

PAIRS, TENANTS = 20, 100
_TENANT = """
[tenants.customer-{0}]
keys = ["key-{0}"]
max_outputs_per_day = 1_000_000
max_device_seconds_per_day = 1_000_000
max_requests_per_minute = 100_000
own_loras = 10
webhook_secrets = ["whsec_c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0"]
"""


def paid_service(setting: Setting) -> dict[str, Any]:
    """Usage cannot be turned off, so both servers record it."""
    workload, keys = setting.workload("small"), setting.scratch / "keys.toml"
    keys.write_text("".join(map(_TENANT.format, range(TENANTS))))
    folder, flags = setting.checkpoint(workload.model), setting.best_flags
    with Arena() as arena:
        arena.add_triptych("bare", folder, *flags, "--no-provenance")
        arena.add_triptych("paid", folder, *flags, "--keys-file", keys, key="key-0")
        arena.warm_up(workload)
        results = arena.race(workload, setting.count(PAIRS))
    bare = results["bare"]["rates"]
    return {
        name: result | spread(result["rates"]) | {"to_bare": ratio(result["rates"], bare)}
        for name, result in results.items()
    }
