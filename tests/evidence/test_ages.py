from executor import Evidence
from executor.util.clock import Ages
from tests.evidence.test_chain import add
from tests.machine import Machine


def test_a_date_that_jumps_ahead_prunes_no_young_record(monkeypatch):
    machine = Machine(monkeypatch)
    Ages()
    add(3)
    machine.move_date(400)
    assert Evidence().prune(90) == 0
    machine.move_date(-400)
    machine.wait(days=91)
    assert Evidence().prune(90) == 3
