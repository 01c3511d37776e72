"""The findings as a shell script for the operator to read and run. It only writes kernel files."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from mq.tuning.check import CheckResult, Severity

_OPENING = """\
#!/bin/sh
# From `mq tune`. Read it, delete what you do not want, and run it as root.
# The kernel forgets all of this at a reboot, and interrupts may then have other numbers.
set -u
root={root}
failed=0

# A write that the kernel refuses, as some drivers do for their interrupts, stops no other.
put() {{
    [ -e "$root/$2" ] && printf '%s\\n' "$1" > "$root/$2" && return
    printf 'Could not write %s to %s\\n' "$1" "$root/$2" >&2
    failed=1
}}"""


def script(findings: Iterable[CheckResult], root: Path) -> str:
    """It writes under the root that the findings were read from."""
    lines = [_OPENING.format(root=shlex.quote(str(root.absolute()).rstrip("/")))]
    for finding in findings:
        if finding.verdict is not Severity.OK and finding.remedy:
            lines += ["", *_section(finding)]
    return "\n".join([*lines, "", 'exit "$failed"'])


def _section(finding: CheckResult) -> Iterator[str]:
    yield from _comment(f"{finding.check}: {finding.found} {finding.reason or ''}")
    yield from _comment(f"{'' if finding.writes else 'By hand: '}{finding.remedy}")
    for write in finding.writes:
        yield shlex.join(["put", write.value, write.path])


def _comment(text: str) -> Iterator[str]:
    """Names that were read from the system can neither end a comment nor steer a terminal."""
    plain = text.encode("unicode_escape").decode()
    for line in textwrap.wrap(plain, 98, break_long_words=False, break_on_hyphens=False):
        yield f"# {line}"
