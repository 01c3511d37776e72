"""What the supervisor runs."""

from mq.coordinator.process import main

main()
