"""Reading and writing single files."""

import os
import stat

import pytest
from xopen import xopen

from primus_core import ConfigError
from primus_core.files import read_text, replacing


def test_writers_that_share_a_process_id_do_not_collide_and_follow_the_umask(tmp_path):
    path, before = tmp_path / "a", os.umask(0o027)
    try:
        with replacing(path) as first, replacing(path) as second:
            first.write(b"the last to finish")
            second.write(b"x" * 99)
    finally:
        os.umask(before)
    assert path.read_bytes() == b"the last to finish"
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, suffix):
    path, text = tmp_path / f"a.{suffix}", "".join(f"é {number}\n" for number in range(999))
    with xopen(path, "wt", encoding="utf-16", threads=0) as stream:
        stream.write(text)
    assert read_text(path) == text
    whole = path.read_bytes()
    for damaged in (whole[:-20], whole[:12] + b"\xff" * 40 + whole[52:]):
        path.write_bytes(damaged)
        with pytest.raises(ConfigError, match="cannot read this file"):
            read_text(path)
