"""What `rebalance`, `remove` and `topic alter -r` share: propose a plan, start it, follow it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Protocol

import typer

from mq import Admin, Move, MoveStatus, PlanProgress
from mq.cli.output import (
    approximate_bytes,
    confirm,
    counted,
    joined,
    respelled,
    say,
    show_json,
    show_table,
)
from mq.cli.progress import ProgressUpdate, progress
from mq.client.tooling import parse_throttle
from mq.protocol.errors import Error
from mq.protocol.moves import DEFAULT_THROTTLE, Goal, PlanState
from mq.protocol.units import format_bytes

_INTERRUPTED = 130
_POLL_SECONDS = 0.25

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what it would do; change nothing.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return once it has begun.")]
Throttle = Annotated[
    str | None,
    typer.Option(
        "--throttle",
        metavar="RATE",
        help="Bytes a second that each node may send and receive for new replicas, as in 50MiB, "
        f"or none. Default: {format_bytes(DEFAULT_THROTTLE)}.",
    ),
]


class PlanStarter(Protocol):
    def __call__(self, *, throttle: int | None, dry_run: bool) -> list[Move]: ...


@dataclass(frozen=True)
class PlanOptions:
    throttle: str | None
    dry_run: bool
    no_wait: bool
    yes: bool
    servers: str | None
    as_json: bool


def run_plan(
    admin: Admin, goal: Goal, start: PlanStarter, options: PlanOptions, question: str | None = None
) -> None:
    """`question` is asked first, unless the plan is running already."""
    asked = DEFAULT_THROTTLE if options.throttle is None else options.throttle
    throttle, plan = parse_throttle(asked), admin.describe_moves().plan
    resumes = plan is not None and plan.state is PlanState.RUNNING and plan.goal == str(goal)
    if options.dry_run:
        _show_dry_run(start(throttle=throttle, dry_run=True), options.as_json)
        return
    if question and not resumes and not options.yes:
        moves = start(throttle=throttle, dry_run=True)
        confirm(f"{question} That takes {_cost(moves)}.", yes=False)
    with interruptible(f"The {goal} may have begun", "mq cluster moves", options.servers):
        moves = start(throttle=throttle, dry_run=False)
        if resumes and options.throttle is not None:
            admin.throttle_moves(throttle)
        status = admin.describe_moves()
    assert status.plan is not None
    if moves:
        state = "is under way, and has left" if resumes else "has begun:"
        say(f"The {goal} {state} {_cost(moves)}. The throttle is {rate(status.plan.throttle)}.")
    if options.no_wait:
        say(respelled("Follow it with `mq cluster moves --wait`.", options.servers))
    else:
        status = follow(admin, _has_ended(status.plan), options.servers)
    if options.as_json:
        show_json({"moves": moves, "copy_bytes": _copy_bytes(moves), "plan": status.plan})
    if not options.no_wait and status.plan and status.plan.goal == str(goal):
        report_end(status.plan)


def follow(admin: Admin, until: Callable[[MoveStatus], bool], servers: str | None) -> MoveStatus:
    follow_command = "mq cluster moves --wait"
    with interruptible("The moves go on", follow_command, servers), progress("Moving") as advance:
        while not until(status := admin.describe_moves()):
            obstacles = tuple(respelled(each, servers) for each in status.obstacles)
            advance(ProgressUpdate(*_progress_of(status), obstacles))
            time.sleep(_POLL_SECONDS)
    return status


def report_end(plan: PlanProgress) -> None:
    if plan.state is PlanState.CANCELLED:
        raise Error(f"The {summary(plan)}.")
    say(f"The {summary(plan)}.")


@contextmanager
def interruptible(what: str, follow_command: str, servers: str | None) -> Iterator[None]:
    """Ctrl-C ends only the command, and says so."""
    try:
        yield
    except KeyboardInterrupt:
        say(respelled(f"{what} without this command. See `{follow_command}`.", servers))
        raise typer.Exit(_INTERRUPTED) from None


def summary(plan: PlanProgress) -> str:
    extent = f"{plan.moves_done:,} of {counted(plan.moves, 'move')}"
    if plan.state is PlanState.RUNNING:
        return f"{plan.goal} has made {extent}, and its throttle is {rate(plan.throttle)}"
    if plan.state is PlanState.CANCELLED:
        return f"{plan.goal} was cancelled after {extent}"
    outcome = f"after {counted(plan.moves, 'move')}" if plan.moves else "as nothing had to move"
    return f"{plan.goal} is done, {outcome}"


def rate(throttle: int | None) -> str:
    return "off" if throttle is None else f"{approximate_bytes(throttle)}/s"


def _has_ended(ours: PlanProgress) -> Callable[[MoveStatus], bool]:
    def has_ended(status: MoveStatus) -> bool:
        plan = status.plan
        return plan is None or plan.id != ours.id or plan.state is not PlanState.RUNNING

    return has_ended


def _progress_of(status: MoveStatus) -> tuple[float, str]:
    plan = status.plan if status.plan and status.plan.state is PlanState.RUNNING else None
    moves = [move for move in status.moves if move.planned or plan is None]
    done, total = (plan.moves_done, plan.moves) if plan else (0, len(moves))
    sizes = [(move.copied_bytes or 0, move.copy_bytes) for move in moves if move.copy_bytes]
    detail = f"{done:,} of {counted(total, 'move')} done"
    if sizes:
        copied, size = map(approximate_bytes, map(sum, zip(*sizes, strict=True)))
        detail += f"; copying {len(sizes):,}, at {copied} of {size}"
    return (done + sum(copied / size for copied, size in sizes)) / max(total, 1), detail


def _show_dry_run(moves: list[Move], as_json: bool) -> None:
    if as_json:
        show_json({"moves": moves, "copy_bytes": _copy_bytes(moves), "plan": None})
        return
    rows = [
        (
            *(move.topic, move.partition, joined(move.replicas), joined(move.target)),
            None if move.copy_bytes is None else approximate_bytes(move.copy_bytes),
        )
        for move in moves
    ]
    if rows:
        show_table([("TOPIC", "PARTITION", "REPLICAS", "TARGET", "COPY"), *rows])
    say(f"It would take {_cost(moves)}. Nothing was changed.")


def _copy_bytes(moves: list[Move]) -> int:
    return sum(move.copy_bytes or 0 for move in moves)


def _cost(moves: list[Move]) -> str:
    at_least = "at least " if any(move.copy_bytes is None for move in moves) else ""
    size = approximate_bytes(_copy_bytes(moves))
    return f"{counted(len(moves), 'move')}, with {at_least}{size} to copy"
