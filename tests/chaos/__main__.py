"""Faults on real processes and a three-broker Kafka, under load, and then an audit."""

import argparse
import functools
import json
import math
import signal
import sys
from pathlib import Path

from tests.chaos.run import run_chaos

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--rounds", type=int, default=10, help="each has 22 faults")
parser.add_argument("--minutes", type=float, default=math.inf, help="begin no round after this")
parser.add_argument("--rate", type=float, default=60, help="the grants a second to aim for")
parser.add_argument("--keep-logs", type=Path, metavar="DIR", help="copy every log there")
options = parser.parse_args()
if options.rounds < 1 or not options.rate > 0:
    parser.error("--rounds and --rate must be above 0")
signal.signal(signal.SIGTERM, signal.default_int_handler)
say = functools.partial(print, file=sys.stderr, flush=True)
figures = run_chaos(
    options.rounds,
    rate=options.rate,
    limit_s=options.minutes * 60,
    keep_logs=options.keep_logs,
    say=say,
)
print(json.dumps(figures, indent=2))
sys.exit(bool(figures["failures"]))
