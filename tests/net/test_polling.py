import pytest

from tensorferry.net import polling


class Clock:
    now = 1000.0

    def lose(self, seconds):
        """A yield that takes so long. Says whether the next wait would poll."""
        self.now += seconds
        polling.yield_core(self.now - seconds)
        return polling.compute_spin_deadline() > self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(polling, "monotonic", lambda: clock.now)
    monkeypatch.setattr(polling, "_lost_seconds", 0.0)
    monkeypatch.setattr(polling, "_resume_time", 0.0)
    return clock


def test_quick_yields_and_short_lived_tasks_do_not_stop_polling(clock):
    assert all(clock.lose(50e-6) for _ in range(1000))
    for seconds in [0.004] * 20 + [60]:
        clock.now += 0.05
        assert clock.lose(seconds)


def test_spinning_is_suspended_while_yields_keep_losing_the_core(clock):
    assert [clock.lose(0.003) for _ in range(3)] == [True, True, False]
    clock.now += 0.501
    assert polling.compute_spin_deadline() > clock.now
    assert not clock.lose(0.003)
    clock.now += 10
    assert clock.lose(0.003)
