"""What transactions cost: `python perf/features/transactions.py ingest` or `... latency`.

Plain and transactional rounds take turns on one cluster, so that noise falls on both alike.
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import mq
from mq.testing import Cluster

VALUE = bytes(1000)
BURST = range(512)
TRANSACTION_SECONDS = 0.1
BOUNDED = {"retention.bytes": "256MiB", "segment.bytes": "256MiB"}


def ingest(producer: mq.Producer, seconds: float, transactional: bool) -> tuple[int, int, float]:
    """The messages sent, the markers that they caused, and the time until all were confirmed."""
    send, sent, markers, start = producer.send, 0, 0, time.monotonic()
    while (now := time.monotonic()) < start + seconds:
        with producer.transaction() if transactional else nullcontext():
            while time.monotonic() < now + TRANSACTION_SECONDS:
                for _ in BURST:
                    send("perf", VALUE)
                sent += len(BURST)
        markers += transactional
    producer.flush()
    return sent, markers, time.monotonic() - start


def compare_ingest(plain: mq.Producer, exact: mq.Producer, rounds: int) -> int:
    offsets, ratios = 0, []
    for _ in range(rounds):
        rates = []
        for producer in (plain, exact):
            sent, markers, seconds = ingest(producer, 1.0, producer is exact)
            offsets += sent + markers
            rates.append(sent / seconds)
        ratios.append(rates[1] / rates[0])
        print(f"plain {rates[0]:11,.0f} msg/s   transactions {rates[1]:11,.0f}   {ratios[-1]:.0%}")
    print(f"Transactions of 100 ms reach {statistics.median(ratios):.0%} (the median round).")
    return offsets


def compare_latency(plain: mq.Producer, exact: mq.Producer, rounds: int) -> int:
    sends, blocks = [], []
    for _ in range(rounds):
        for _ in range(100):
            start = time.perf_counter()
            plain.send("perf", VALUE).result()
            sends.append(time.perf_counter() - start)
        for _ in range(100):
            start = time.perf_counter()
            with exact.transaction():
                exact.send("perf", VALUE)
            blocks.append(time.perf_counter() - start)
    for name, seconds in (("A plain send", sends), ("A one-record transaction", blocks)):
        cuts = statistics.quantiles(seconds, n=100)
        print(f"{name:25} p50 {cuts[49] * 1000:5.1f} ms   p99 {cuts[98] * 1000:5.1f} ms")
    return len(sends) + 2 * len(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["ingest", "latency"])
    parser.add_argument("--nodes", type=int, help="Default: 1 for ingest, 3 for latency.")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", default="/var/tmp", help="Where the nodes' data goes.")
    arguments = parser.parse_args()
    compare, nodes = (compare_ingest, 1) if arguments.work == "ingest" else (compare_latency, 3)
    with (
        Cluster(arguments.nodes or nodes, directory=arguments.dir) as cluster,
        mq.Admin(cluster.servers) as admin,
        mq.Producer(cluster.servers) as plain,
        mq.Producer(cluster.servers, transactional_id="perf") as exact,
    ):
        admin.create_topic("perf", config=BOUNDED)
        with exact.transaction():
            pass
        expected = compare(plain, exact, arguments.rounds)
        if (stored := admin.describe_topic("perf").partitions[0].end_offset) != expected:
            raise SystemExit(f"The log ends at offset {stored}, and should end at {expected}.")


if __name__ == "__main__":
    main()
