from typing import final

from mq.protocol.stats import TurnTimes

@final
class TurnTimer:
    def times(self) -> TurnTimes:
        """Since the loop was made."""
