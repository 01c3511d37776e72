import re

from tests.exporter.promtool import DEPLOY, promtool


def test_prometheus_accepts_the_rules():
    promtool("check", "rules", "--lint-fatal", "alerts.yml")


def test_the_alerts_fire_when_they_should_and_not_before():
    promtool("test", "rules", "alerts.test.yml")


def test_every_alert_has_a_test_and_a_row_in_the_manual():
    alerts = set(re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r'alertname="(\w+)"', (DEPLOY / "alerts.test.yml").read_text()))
    assert alerts == set(
        re.findall(r"`(Mq\w+)`", (DEPLOY / "../docs/operations/monitoring.md").read_text())
    )
