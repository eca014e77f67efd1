"""What a sweep shows: a bar on a terminal, a line for each job that ends, and a summary."""

import contextlib
import sys
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from slotbus.cli.looking import duration
from slotbus.cli.output import print_error, print_json, print_table, printable
from slotbus.jobs.sweep import Result
from slotbus.jobs.sweep_file import SweepFolder
from slotbus.messages import Queued


class SweepView:
    def __init__(self, folder: SweepFolder, total: int, done_before: int, as_json: bool) -> None:
        self.failed: list[Result] = []
        self._as_json = as_json
        self._folder = folder
        self._total = total
        self._done_before = done_before
        self._succeeded = self._running = 0
        self._reasons: set[str] = set()
        self._bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=total, completed=done_before)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # the terminal has gone
            if not self._bar.disable:
                self._bar.stop()
            show = print_json if self._as_json else _print_summary
            show(self._summary())

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            if self._bar.disable:
                print_error(text)
            else:
                self._bar.console.out(f"slotbus: {printable(text)}", highlight=False)

    def on_queued(self, answer: Queued) -> None:
        if answer.reason not in self._reasons:
            self._reasons.add(answer.reason)
            self.say(f"jobs are waiting ({answer.reason}): {answer.detail}")

    def on_running(self, count: int) -> None:
        self._running = count
        self._draw()

    def on_result(self, result: Result) -> None:
        if result.problem:
            self.failed.append(result)
        else:
            self._succeeded += 1
        where = f" on {result.node} after {duration(result.seconds)}" if result.node else ""
        outcome = f"failed{where}: {result.problem}" if result.problem else f"succeeded{where}"
        self.say(f"[{self._ended}/{self._total}] line {result.line.number} {outcome}")
        self._draw()

    @property
    def _ended(self) -> int:
        return self._done_before + self._succeeded + len(self.failed)

    def _draw(self) -> None:
        counts = f"{self._running} running, {len(self.failed)} failed"
        self._bar.update(self._task, completed=self._ended, description=counts)

    def _summary(self) -> dict[str, Any]:
        failures = [
            {
                "line": line.number,
                "job": line.text,
                "problem": problem,
                "node": node,
                "log": str(self._folder.log_path(line)) if node else None,
            }
            for line, problem, node, _ in sorted(self.failed, key=lambda r: r.line.number)
        ]
        return {
            "succeeded": self._succeeded,
            "failed": len(failures),
            "done_before": self._done_before,
            "not_run": self._total - self._ended,
            "log_dir": str(self._folder.path),
            "failures": failures,
        }


def _print_summary(summary: dict[str, Any]) -> None:
    if failures := summary["failures"]:
        rows = [(f["line"], f["problem"], f["log"] or "-", f["job"]) for f in failures]
        print_table(("LINE", "PROBLEM", "LOG", "JOB"), rows)
    counts = [f"{summary['succeeded']} succeeded", f"{summary['failed']} failed"]
    if summary["done_before"]:
        counts.append(f"{summary['done_before']} done before")
    if summary["not_run"]:
        counts.append(f"{summary['not_run']} not run")
    print(printable(f"{', '.join(counts)}; logs are in {summary['log_dir']}"), flush=True)
