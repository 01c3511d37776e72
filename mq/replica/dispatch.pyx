"""What a shard's core does for every request, every sync and every turn.

This is the compiled base of `ReplicaHost`, which adds metadata, control requests and timers.
"""

from mq.log.append cimport BaseLog
from mq.protocol.wire cimport KIND_CONTROL, KIND_COORDINATOR_PRODUCE, KIND_FETCH, KIND_PRODUCE
from mq.records.memory cimport BufferView, view_writable, window
from mq.replica.commit cimport BaseLeader
from mq.replica.follower cimport Follower
from mq.replica.turn cimport Role

from mq.protocol.errors import Error, InvalidRequest
from mq.replica.effects import Caller, Reply


cdef class BaseHost:
    def request(self, bytes client not None, Header header not None, body):
        cdef BufferView data = view_writable(body)
        self.serve(client, header, data.start, data.size)

    def log_synced(self, BaseLog log not None):
        cdef Role role = self._context.roles.get(log.id)
        if role is not None and role.log is log:
            role.synced()

    def end_turn(self):
        return self.finish_turn()

    cdef int serve(self, bytes client, Header header, uint8_t* body, Py_ssize_t size) except -1:
        cdef bint is_produce = header.code in (KIND_PRODUCE, KIND_COORDINATOR_PRODUCE)
        try:
            if not (is_produce or header.code in (KIND_FETCH, KIND_CONTROL)):
                raise InvalidRequest(f"A shard serves no request of kind {header.kind.name}.")
            rights = self._context.authorizer.authorize_kind(client, header.kind)
            if is_produce:
                self._produces.receive(client, header, rights, body, size)
            elif header.code == KIND_FETCH:
                self._fetches.receive(Caller(client, header), window(body, size))
            else:
                self._control(Caller(client, header), body[:size])
        except Error as error:
            self._context.metrics.refused(error)
            self._context.effects.append(Reply(client, *header.refusal(error)))
        return 0

    cdef list finish_turn(self):
        cdef BaseContext context = self._context
        context.storage.end_turn()  # First, so that the device works while the followers are told.
        while context.changed or context.advanced:
            if context.changed:
                changed, context.changed = context.changed, {}
                for partition in changed:
                    self._notify(partition, context.now())
            self._wake_watchers()
        if self._follower_sessions.due:
            self._follower_sessions.respond()
        if self._fetches.due:
            self._fetches.respond()
        if self._fetcher.due:
            self._fetcher.send_fetches()
        self._produces.release(self._is_stopped)
        if not self._is_settled:
            self._settle()
        context.end_turn()
        effects, context.effects = context.effects, []
        return effects

    cdef int _wake_watchers(self) except -1:
        cdef Role role
        for role in self._context.advanced:
            role.is_advanced = False
            if self._context.roles.get(role.partition) is not role:
                continue
            if isinstance(role, BaseLeader):
                self._fetches.wake(role.partition)
                self._follower_sessions.wake(role.partition)
                self._active[role.partition] = None
            else:
                self._fetcher.follow(role.partition, <Follower>role)
        self._context.advanced.clear()
        return 0
