"""What runs a client: its `session`, which has no I/O, and the threads that drive it.

session.pyx       a client's state, and the operations that wait on it
driver            runs a session for blocking code, as `mq.aio.driver` does on an event loop
turns.pyx         the driver's steady half: which thread takes a turn, and how callers wait
script, facade    calls that run outside the session, and the public methods made from them
callback_thread   runs the user's callbacks and log handlers
signals.pyx       keeps signal handlers and finalizers out of a session's turn
green_threads     waiting under gevent and eventlet
shutdown          flushes and closes the clients as the process ends, with exit_hooks.pyx
"""
