import asyncio

from mq.exporter.cache import CachedResult
from mq.exporter.metrics import render
from mq.exporter.scrape import MAX_GROUP_TOPICS, MAX_TOPICS, NodeReadings
from mq.monitor.lag import GroupLag, LagReport
from mq.monitor.probes import why_unhealthy, why_unready
from mq.protocol.stats import TopicStats
from tests.exporter.scraping import Scraped
from tests.monitor.samples import sample


def rendered(node, lags=()):
    readings = NodeReadings(1, node, None, LagReport(list(lags), 0), 0, {}, 0, 0, 0)
    return render(readings).decode()


def test_a_scrape_keeps_the_largest_topics_and_says_how_many_series_it_left_out():
    topics = {f"t{size}": TopicStats(size, {}) for size in range(MAX_TOPICS + 3)}
    lags = [GroupLag(f"g{number}", "t", 0) for number in range(MAX_GROUP_TOPICS + 2)]
    text = rendered(sample(topics=topics), lags)
    assert text.count("\nmq_topic_log_bytes{") == MAX_TOPICS
    assert text.count("\nmq_group_lag_seconds{") == MAX_GROUP_TOPICS
    assert '"t3"' in text
    assert '"t2"' not in text
    assert 'mq_omitted_series{of="topics"} 3.0\nmq_omitted_series{of="groups"} 2.0' in text


def test_a_sum_over_shards_is_left_out_while_one_is_silent():
    node = sample(shards=2, topics={"t": TopicStats(5, {})}, errors={"Busy": 1})
    assert Scraped(rendered(node))("mq_errors_total") == 2
    del node.shards[1]
    seen = Scraped(rendered(node))
    assert seen("mq_errors_total") is seen("mq_topic_log_bytes") is None
    assert (seen("mq_log_bytes", shard="0"), seen("mq_node_ready")) == (5, 0)


def test_a_name_cannot_add_a_series():
    name = 'g"} 1\nmq_node_ready{a="\\'
    seen = Scraped(rendered(None, [GroupLag(name, "t", 0, messages=7)]))
    assert (seen("mq_group_lag_messages", group=name), seen("mq_node_ready")) == (7, 0)


def test_a_node_that_opens_its_logs_is_healthy_but_not_ready():
    opening = sample(started=False)
    assert (why_unhealthy(opening), why_unready(opening)) == (None, "Shard 0 is opening its logs.")


def test_callers_share_one_run_of_the_work_though_one_gives_up():
    async def ask():
        runs = iter(range(100))
        shared = CachedResult(lambda: next(runs))
        quitter, *others = (asyncio.create_task(shared.get()) for _ in range(20))
        await asyncio.sleep(0)
        quitter.cancel()
        return await asyncio.gather(*others)

    assert asyncio.run(ask()) == [0] * 19
