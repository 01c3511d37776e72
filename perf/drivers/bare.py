"""Sends one ready-made buffer to the bare pipeline, over and over."""

import time

import zmq

from perf.drivers.protocol import carry_out, read_order
from perf.peers.bare_server import SLOT_BYTES, WINDOW


def main() -> None:
    order = read_order()
    # Whole slots keep the writes aligned, which lets the kernel use large pages for the file.
    request = b"".join(order.values())[:SLOT_BYTES]
    dealer = zmq.Context().socket(zmq.DEALER)
    dealer.connect(f"tcp://{order.servers}")

    def load(seconds: float) -> tuple[int, float]:
        sent, began = 0, time.monotonic()
        while time.monotonic() < began + seconds:
            if sent >= WINDOW:
                dealer.recv()
            dealer.send(request, copy=False)
            sent += 1
        for _ in range(min(sent, WINDOW)):
            dealer.recv()
        return sent * SLOT_BYTES // order.load.size_bytes, time.monotonic() - began

    carry_out(order, load)


if __name__ == "__main__":
    main()
