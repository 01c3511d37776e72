"""How late each received message is. In Python this took a fifth of a core at 300,000 a second."""

from cpython cimport array
from libc.stdint cimport int64_t, uint8_t


def count_ages(
    array.array low_counts not None,
    dict counts not None,
    list records not None,
    double now,
    double interval,
    int lap_length,
    int64_t first,
):
    cdef int64_t steps, index, lap, number, low_steps = len(low_counts)
    cdef const uint8_t* stamp
    cdef bytes value
    if low_counts.typecode != "q":
        raise TypeError("The counts must be an array of type q.")
    for record in records:
        value = record.value
        if value is None or len(value) < 8:
            continue
        stamp = value
        index = stamp[2] | stamp[3] << 8
        lap = stamp[4] | stamp[5] << 8 | stamp[6] << 16 | <int64_t>stamp[7] << 24
        number = lap * lap_length + index
        if number < first:
            continue
        steps = <int64_t>(now - number * interval)
        if 0 <= steps < low_steps:
            low_counts.data.as_longlongs[steps] += 1
        else:
            counts[steps] = counts.get(steps, 0) + 1
