"""Long work on the runtime's threads puts off a full garbage collection, but not for ever."""

import subprocess
import sys

import pytest

# It keeps enough objects for several full collections, and prints how many were made.
SCRIPT = """
import gc, sys, weakref
from hwrt.values import pacing

class Cycle:
    def __init__(self):
        self.own = self

rounds, mode = int(sys.argv[1]), sys.argv[2]
pacing._TURN_S = 0
gc.collect()
if mode == "frozen":
    gc.freeze()
if mode != "on the loop":
    pacing.pace_this_thread()
gc.set_threshold(500, 2, 10)
made, frozen, kept, dead = gc.get_stats()[2]["collections"], gc.get_freeze_count(), [], []
for _ in range(rounds):
    kept += ([] for _ in range(1000))
    dead.append(weakref.ref(Cycle()))
    pacing.give_way()
gc.collect(1)
assert gc.get_threshold() == (500, 2, 10) and abs(gc.get_freeze_count() - frozen) < 1000
assert not any(each() for each in dead), "young garbage was made old"
print(gc.get_stats()[2]["collections"] - made)
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector counts differently")
@pytest.mark.parametrize(
    ("rounds", "mode", "collects"),
    [(100, "paced", False), (100, "on the loop", True), (100, "frozen", True), (600, "paced", True)],
)
def test_a_full_collection_is_postponed_only_by_paced_work_and_only_so_often(rounds, mode, collects):
    made = subprocess.run([sys.executable, "-c", SCRIPT, str(rounds), mode], capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    assert (int(made.stdout) > 0) == collects
