"""How late each received message is. In Python this took a fifth of a core at 300,000 a second."""

from libc.stdint cimport int64_t, uint8_t


def count_ages(
    dict counts not None, list records not None, double now, double interval, int lap_length
):
    cdef int64_t steps, run_steps = 0, run_length = 0, index, lap
    cdef const uint8_t* stamp
    cdef bytes value
    for record in records:
        value = record.value
        if value is None or len(value) < 8:
            continue
        stamp = value
        index = stamp[2] | stamp[3] << 8
        lap = stamp[4] | stamp[5] << 8 | stamp[6] << 16 | <int64_t>stamp[7] << 24
        steps = <int64_t>(now - (lap * lap_length + index) * interval)
        if steps != run_steps and run_length:
            counts[run_steps] = counts.get(run_steps, 0) + run_length
            run_length = 0
        run_steps = steps
        run_length += 1
    if run_length:
        counts[run_steps] = counts.get(run_steps, 0) + run_length
