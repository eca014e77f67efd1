"""python -m tests.simulation --seeds 10000, or --seed N --trace to replay one."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.run import run_seed

_SEEDS_PER_TASK = 50


def attempt(seeds):
    gc.set_threshold(50_000)
    began = time.process_time()
    seen = Counter()
    failures = {}
    for seed in seeds:
        try:
            outcome = run_seed(seed)
        except Exception as error:
            failures[seed] = traceback.format_exception_only(error)[-1].strip()
        else:
            seen += outcome.seen + Counter({"simulated seconds": round(outcome.seconds)})
    return time.process_time() - began, seen, failures


def sweep(seeds, jobs):
    cpu_s = 0.0
    seen = Counter()
    failed = 0
    done = 0
    tasks = [seeds[n : n + _SEEDS_PER_TASK] for n in range(0, len(seeds), _SEEDS_PER_TASK)]
    with ProcessPoolExecutor(jobs) as workers:
        for task, (used_s, more, failures) in zip(tasks, workers.map(attempt, tasks), strict=True):
            cpu_s += used_s
            seen += more
            done += len(task)
            failed += len(failures)
            for seed, error in failures.items():
                print(f"seed {seed}: {error[:400]}", flush=True)
            if done % 500 == 0:
                print(f"{done:,} seeds, {failed} failed", file=sys.stderr, flush=True)
    print(", ".join(f"{what} {count:,}" for what, count in sorted(seen.items())))
    print(f"{len(seeds):,} seeds from {seeds[0]} in {cpu_s:.0f} s of CPU: {failed} failed")
    if failed:
        print("Replay one with: python -m tests.simulation --seed N --trace")
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--seed", type=int, help="run only this one, and print its digest")
    parser.add_argument("--trace", action="store_true", help="with --seed: print every event")
    options = parser.parse_args()
    if options.seeds < 1 or (options.jobs or 1) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.seed is not None:
        print(run_seed(options.seed, print if options.trace else None).digest)
    elif sweep(range(options.first, options.first + options.seeds), options.jobs):
        sys.exit(1)


if __name__ == "__main__":
    main()
