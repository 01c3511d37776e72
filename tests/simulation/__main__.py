"""Runs seeds on all cores, or replays one with a trace. `scripts/simulate` calls this."""

import argparse
import gc
import os
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from tests.simulation.mixes import AIMED, GENERAL
from tests.simulation.runs import run_seed

_PROGRESS_SECONDS = 10
_RUNS_PER_JOB = 5


def seed_range(text):
    first, _, last = text.partition("-")
    if seeds := range(int(first), int(last or first) + 1):
        return seeds
    raise ValueError(text)


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_many(runs, jobs):
    began = told_at = time.monotonic()
    coverage, failed, cpu_seconds = Counter(), [], 0.0
    gc.freeze()  # Or the collection after each run would walk every module too.
    with ProcessPoolExecutor(jobs) as pool:
        results = pool.map(run_seed, *zip(*runs, strict=True), chunksize=_RUNS_PER_JOB)
        for done, result in enumerate(results, 1):
            coverage.update(result.coverage)
            cpu_seconds += result.cpu_seconds
            if result.failure:
                failed.append(f"{result.seed} ({result.mix_name})")
                print(result.failure, end="\n\n", flush=True)
            if (now := time.monotonic()) > told_at + _PROGRESS_SECONDS:
                told_at, left = now, (now - began) * (len(runs) - done) / done
                progress = f"{done:,} of {len(runs):,} runs, {len(failed)} failed"
                print(f"{progress}, {left:.0f} s to go", file=sys.stderr)
    for name in sorted(coverage, key=lambda name: (name.startswith("fault:"), name.lower())):
        print(f"{coverage[name]:>14,}  {name}")
    print(
        f"{len(runs):,} runs in {time.monotonic() - began:.0f} s, "
        f"{cpu_seconds / len(runs):.3f} s of CPU each. "
        + (f"Failed: {', '.join(failed)}" if failed else "No violation.")
    )
    return bool(failed)


def replay(runs):
    failures = [run_seed(seed, mix_name, trace=print).failure for seed, mix_name in runs]
    print("\n".join(filter(None, failures)) or "No violation.")
    return any(failures)


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description="Runs simulated clusters.")
    add = parser.add_argument
    add("seeds", type=seed_range, nargs="?", default="1-1000", help="N or FIRST-LAST (1-1000)")
    add("--mix", choices=[*GENERAL, *AIMED], help="only this one, not each general mix")
    add("--trace", action="store_true", help="print all that happens")
    add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="(one for each core)")
    arguments = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    runs = list(product(arguments.seeds, [arguments.mix] if arguments.mix else GENERAL))
    if arguments.trace:
        return replay(runs)
    return run_many(runs, arguments.jobs)


if __name__ == "__main__":
    sys.exit(main())
