from array import array

from mq import Record

def count_ages(
    low_counts: array[int],
    counts: dict[int, int],
    records: list[Record],
    now: float,
    interval: float,
    lap_length: int,
    first: int,
) -> None:
    """Count each record under `int(now - number * interval)`, by the number in its value's stamp.

    It goes in `low_counts` if that is long enough. Numbers below `first` are left out. A value
    without a stamp is left for the check to report.
    """
