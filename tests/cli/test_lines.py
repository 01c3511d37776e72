import os
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mq import Error, MessageTooLarge
from mq.cli.lines import read_lines

BOM = b"\xef\xbb\xbf"


def lines_of(content):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        file.seek(0)
        return [line for _, lines in read_lines(file.fileno(), 100, 100) for line in lines]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"", []),
        (b"a\nb", [b"a", b"b"]),
        (BOM + b"a\r\n\r\n b \r\n", [b"a", b"", b" b "]),
        (BOM + b"a", [b"a"]),
        (b"a\n" + BOM + b"b\rc\r\r\n\xff\x00\n", [b"a", BOM + b"b\rc\r", b"\xff\x00"]),
    ],
)
def test_only_line_ends_and_an_opening_mark_are_removed(content, lines):
    assert lines_of(content) == lines


@pytest.mark.parametrize(
    ("content", "fix"), [("a\nb\n".encode("utf-16"), "iconv"), (b"a\rb\r", "tr")]
)
def test_a_file_that_would_be_misread_is_refused(content, fix):
    with pytest.raises(Error, match=fix):
        lines_of(content)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=20, max_size=20))
def test_lines_do_not_depend_on_how_the_stream_is_cut(sizes):
    rest = BOM + b"one\r\ntwo\n\nend"
    reading, writing = os.pipe()
    reader, lines = read_lines(reading, 100, 100), []
    for size in sizes:
        piece, rest = rest[:size], rest[size:]
        os.write(writing, piece)
        if b"\n" in piece:
            lines += next(reader).lines
    os.close(writing)
    lines += [line for _, found in reader for line in found]
    os.close(reading)
    assert lines == [b"one", b"two", b"", b"end"]


def test_a_line_without_an_end_is_refused_by_number_and_not_read_on():
    with open("/dev/zero", "rb") as endless, pytest.raises(MessageTooLarge, match="Line 1 "):
        list(read_lines(endless.fileno(), 1 << 20, 1 << 20))
