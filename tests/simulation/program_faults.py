"""Faults of users' programs. They are called as those in `faults.py` are."""

from tests.simulation.faults import SPARED

_NOTICE_SECONDS = 0.15


def kill_program(nemesis, _):
    if (program := nemesis.some_program()) is None:
        return SPARED
    program.kill()
    return nemesis.later(program.job.replace, program)


def stop_program(nemesis, _):
    """It leaves cleanly, and a successor joins later."""
    if (program := nemesis.some_program()) is None:
        return SPARED
    program.stop()
    return nemesis.later(program.job.replace, program)


def pause_program(nemesis, _):
    if (program := nemesis.some_program()) is None:
        return SPARED
    return _pause(nemesis, program)


def supplant_program(nemesis, _):
    """It is taken for dead and replaced, and then wakes up beside its successor."""
    if (program := nemesis.some_program()) is None:
        return SPARED
    seconds = nemesis.duration()
    _pause(nemesis, program, seconds)
    program.job.replace(program)
    return nemesis.later(program.stop, seconds=seconds + nemesis.duration())


def stall_program(nemesis, _):
    """It goes on running, but all that it sends arrives late."""
    if (program := nemesis.some_program()) is None:
        return SPARED
    seconds = nemesis.duration()
    for client in program.clients:
        for connection in client.connections.values():
            connection.stall(seconds)
            nemesis.later(connection.stall, 0, seconds=seconds)
    return None


def double_program(nemesis, node):
    """Its connections stall, and a successor starts while it works through what it has fetched."""
    if (program := nemesis.some_program()) is None:
        return SPARED
    stall_program(nemesis, node)
    return program.job.replace(program)


def strand_requests(nemesis, node):
    """What it next sends to the node arrives long after the retry, on a connection given up."""
    if (program := nemesis.some_program()) is None:
        return SPARED
    seconds = nemesis.duration()
    for client in program.clients:
        if connection := client.connections.get(node.address):
            connection.stall(_NOTICE_SECONDS + seconds)
            nemesis.later(connection.reset, seconds, seconds=_NOTICE_SECONDS)
    return None


def _pause(nemesis, program, seconds=None):
    seconds = seconds or nemesis.duration()
    program.note("is paused for %.3f s", seconds)
    for client in program.clients:
        client.pause()
        nemesis.later(client.resume, seconds=seconds)


WEIGHTS = {
    kill_program: 4,
    stop_program: 3,
    pause_program: 3,
    supplant_program: 2,
    stall_program: 2,
    strand_requests: 2,
}
