"""What a chaos run prints: each fault as it happens, then the downtimes and the anomalies."""

import time
from collections import defaultdict
from statistics import median


class Report:
    def __init__(self):
        self.downtimes = defaultdict(list)  # seconds, by kind of fault
        self.anomalies = []
        self._summaries = []

    def begin(self, fault, scene):
        """With the time of day, by which to find the fault in the nodes' logs."""
        number = sum(map(len, self.downtimes.values())) + 1
        aim = (
            f"partition {scene.partition.partition}, leader {scene.leader}, "
            f"coordinator {scene.coordinator}"
        )
        print(f"{time.strftime('%H:%M:%S')} {number:>4}  {fault:<28} {aim}: ", end="", flush=True)

    def end(self, fault, downtime, seconds):
        self.downtimes[fault].append(downtime)
        print(f"down {downtime:.2f} s, healed after {seconds:.1f} s", flush=True)

    def judge(self, subject, summary, anomalies):
        self._summaries.append(f"{subject}: {summary}")
        self.anomalies += [f"{subject}: {anomaly}" for anomaly in anomalies]

    def __str__(self):
        rows = [
            f"{fault:<28} {len(seconds):>5} {median(seconds):>8.2f} s {max(seconds):>8.2f} s"
            for fault, seconds in sorted(self.downtimes.items())
        ]
        title = f"{'Downtime by fault':<28} {'count':>5} {'median':>10} {'longest':>10}"
        return "\n".join(["", title, *rows, "", *self._summaries, *self.anomalies])
