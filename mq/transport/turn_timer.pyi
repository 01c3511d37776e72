from mq.protocol.stats import TurnTimes

def turn_times() -> TurnTimes:
    """Since this process began."""
