"""Every benchmark in turn, each in its own process, as one Markdown page.

By default it runs those that measure speed, which need a quiet machine.
"""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

from benchmarks.harness import create_parser

GROUPS = {
    "speed": (
        "stream",
        "thz_stream",
        "scoring",
        "commands",
        "transfer_speed",
        "drift_cost",
        "thz_rvm",
        "reading",
        "history",
    ),
    "accuracy": ("accuracy", "intervals", "papers", "drift", "thz_optics", "thz_polymers"),
    "endurance": ("faults", "soak"),
}
PEERS = ("numpy", "scikit-learn", "chemotools", "pandas", "paho-mqtt")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=["speed"])
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()},")
    print(", ".join(f"{name} {version(name)}" for name in PEERS))
    failed = []
    for name in (name for group in args.groups for name in GROUPS[group]):
        print(f"\n## {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", args.data]):
            failed.append(name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
