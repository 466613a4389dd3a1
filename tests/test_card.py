"""A run on a card keeps what it has found, whichever stage fails or hangs."""

import sys

from tests.card import Stage, run


def python(code):
    return [sys.executable, "-uc", code]


def test_a_failed_or_endless_stage_keeps_its_log_and_lets_the_next_run(tmp_path):
    reads_summary = python(f"print(open({str(tmp_path / 'summary.txt')!r}).read())")
    stages = [
        Stage({"failing": python("raise SystemExit(3)"), "fine": python("")}, None),
        Stage({"endless": ["sh", "-c", "echo begun; sleep 500"]}, 3),
        Stage({"last": reads_summary}, None),
    ]
    assert not run(stages[:1], tmp_path)
    assert "failing: failed with exit code 3" in (tmp_path / "summary.txt").read_text()
    assert not run(stages[1:], tmp_path)
    assert (tmp_path / "endless.log").read_text() == "begun\n"
    assert "endless: ran out of time" in (tmp_path / "last.log").read_text()
    assert run(stages[2:], tmp_path)
