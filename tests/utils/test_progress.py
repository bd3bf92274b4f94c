"""Lines of progress in a log."""

from itertools import count

from tooltune.utils import progress


def test_a_log_gets_the_time_left_at_the_pace_so_far(monkeypatch, warned, caplog):
    caplog.set_level("INFO", "tooltune")
    clock = count(0, 100)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    assert list(progress.shown(range(50), "Scoring", "items", total=50)) == list(range(50))
    assert warned("Scoring: 8 of 50 items. About 1 h 10 min left.") and warned("47 of 50 items. About 5 min left.")
    assert warned("Scoring: 1 of 50 items.\n") and warned("50 of 50 items.\n")
