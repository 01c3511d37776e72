"""Users' programs: processes that call the SDK, and that faults can kill, pause and replace."""

from mq.client.net import calls
from mq.client.runtime.script import UserCall
from mq.protocol.errors import Error
from tests.simulation.client import Client
from tests.simulation.events import Violation

_RESTART_SECONDS = 0.3


class Program:
    """One process. Its `main` yields a client and an operation, where real code would block."""

    def __init__(self, job):
        self.job = job
        self.world = job.world
        self.name = f"{job.name}.{len(job.programs)}"
        self.clients = []
        self.is_running = True
        self.is_stopping = False

    def __str__(self):
        return self.name

    def main(self):
        raise NotImplementedError

    def start(self):
        self.note("starts")
        self._script = self.main()
        self._step(None)

    def stop(self):
        """Ask it to finish what it is doing, and to exit."""
        self.is_stopping = True

    def kill(self):
        self.is_running = False
        for client in self.clients:
            client.kill()

    def add_client(self):
        self.clients.append(Client(self.world, self.name, self.world.shape.client_timeout_seconds))
        return self.clients[-1]

    def note(self, text, *arguments):
        self.world.clock.note(self, text, *arguments)

    def sleep(self, seconds):
        client = self.clients[0]
        yield client, calls.sleep(client.session, self.world.clock.now + seconds)

    def follow(self, script, place):
        """Carry out a script of the SDK's. `place` turns a step into a client and an operation."""
        try:
            step = next(script)
            while True:
                try:
                    result = _call(step) if isinstance(step, UserCall) else (yield place(step))
                except Error as error:
                    step = script.throw(error)
                else:
                    step = script.send(result)
        except StopIteration as end:
            return end.value

    def _step(self, task):
        try:
            client, operation = self._resume(task)
        except StopIteration:
            self.note("exits")
            self.kill()
            self.job.exited(self)
        except Error as error:
            raise Violation(f"{self} fails: {error!r}") from error
        else:
            callbacks = client.session.callbacks
            task = client.start(operation, lambda: callbacks.append(lambda: self._step(task)))

    def _resume(self, task):
        try:
            result = task and task.result()
        except Error as error:
            return self._script.throw(error)
        return self._script.send(result)


def _call(call):
    for item in call.items:
        call.function(item)


class Job:
    """Keeps one program running under one name, as a service manager would."""

    def __init__(self, world, name, make_program):
        self.world = world
        self.name = name
        self.programs = []
        """All that it has started. Earlier ones may linger."""

        self._make_program = make_program
        self._is_over = False
        world.jobs.append(self)
        self.start()

    @property
    def running(self):
        return [program for program in self.programs if program.is_running]

    def start(self):
        self.programs.append(self._make_program(self))
        self.programs[-1].start()

    def replace(self, program):
        """Start a successor, unless it has one."""
        if program is self.programs[-1] and not self._is_over:
            self.start()

    def wind_up(self):
        """Stop it for good, and say what is still running."""
        self._is_over = True
        for program in self.running:
            program.stop()
        return next((f"{program} is still running" for program in self.running), None)

    def exited(self, program):
        if not program.is_stopping:
            self.world.clock.after(_RESTART_SECONDS, self.replace, program)
