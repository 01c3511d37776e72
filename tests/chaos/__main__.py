"""The command line of a chaos run. `scripts/chaos` calls this."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.chaos.namespaces import obstacle
from tests.chaos.report import Report
from tests.chaos.run import WORKLOADS, all_faults, run, schedule


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def names(text):
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def make_parser():
    parser = argparse.ArgumentParser("scripts/chaos", description="Harms a real cluster.")
    add = parser.add_argument
    add("faults", type=count, nargs="?", default=100, help="how many (100)")
    add("--seed", type=int, default=random.randrange(1_000_000), help="(a random one)")
    add("--only", type=names, metavar="FAULT,...", help="use only these kinds of fault")
    add("--workloads", type=names, metavar="NAME,...", default=list(WORKLOADS), help="(all)")
    add("--loopback", action="store_true", help="make no namespaces, even as root")
    add("--patient", action="store_true", help="give no client a short timeout: for busy machines")
    add("--keep", action="store_true", help="keep the logs of a run that passes")
    return parser


def choose(parser, chosen, known):
    for name in chosen:
        if name not in known:
            parser.error(f"{name!r} is not one of {', '.join(known)}")
    return [name for name in known if name in chosen]


def main():
    parser = make_parser()
    arguments = parser.parse_args()
    workloads = choose(parser, ["stream", *arguments.workloads], WORKLOADS)
    by_name = {fault.name: fault for fault in all_faults(workloads)}
    kinds = [by_name[name] for name in choose(parser, arguments.only or by_name, by_name)]
    if not shutil.which("etcd"):
        parser.error("etcd is not installed (Debian: etcd-server)")
    if reason := "--loopback was given" if arguments.loopback else obstacle():
        print(f"On loopback, without network faults, full disks and power cuts: {reason}.")
        if not (kinds := [fault for fault in kinds if not fault.needs_namespaces]):
            parser.error("that leaves none of the faults in --only")

    seed, report, began = arguments.seed, Report(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="mq-chaos-"))
    print(f"Seed {seed}, with logs in {folder}")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        faults = schedule(seed, kinds, arguments.faults)
        run(folder, seed, faults, workloads, report, isolated=not reason, patient=arguments.patient)
    except KeyboardInterrupt:
        status, verdict = 130, "Interrupted, so nothing was judged."
    except Exception:
        print(f"\n{traceback.format_exc()}{report}")
        print(f"FAILED. Repeat it with --seed {seed}. The logs and the data are in {folder}")
        return 1
    else:
        status, verdict = (
            0,
            f"{len(faults)} faults in {time.monotonic() - began:.0f} s. No anomaly.",
        )
    if not arguments.keep:
        shutil.rmtree(folder)
    print(f"{report}\n{verdict}")
    return status


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # After a failure, clients would go on waiting for a cluster that is gone.
