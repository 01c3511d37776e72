from posix.signal cimport sigset_t

# Between the two, signals are blocked in this thread and the garbage collector is paused.
# Call the second only if the first has returned.
cdef int hold_interruptions(sigset_t* before) except -1
cdef int allow_interruptions(const sigset_t* before) except -1

cdef bint has_handlers() except -1
