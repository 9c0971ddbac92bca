"""What every launch of the team runs: a list of stages, with a counter between each and the next."""

from mxtile.cpu.drivers.native import add, back_off, call, peek, read, word
from mxtile.cpu.jobs import ARRIVED, LAUNCH, PRESENT, STAGES, Launch, Stage

_STAGE_BYTES = 8 * len(Stage._fields)
# A stage's PRESENT counter has the threads that are inside it in its low half, and those that have left in its high.
_LEFT = 1 << 32


def work(base: int) -> None:
    launch = read(Launch, base + LAUNCH)
    thread = add(base + ARRIVED, 1)
    for number in range(launch.stage_count):
        stage = read(Stage, base + STAGES + number * _STAGE_BYTES)
        rows = word(stage.rows_at)
        present = stage.counters + PRESENT
        if rows == 0:
            continue
        if thread < stage.threads:
            # Once a thread has left, all the work is claimed. The scratch may even belong to a later stage by now.
            if add(present, 1) < _LEFT:
                call(stage.body, stage.counters, stage.job, stage.scratch, rows, thread, stage.threads)
            add(present, _LEFT - 1)
        spins = 0
        while number + 1 < launch.stage_count:  # the end of the launch waits for the last stage
            state = peek(present)
            if state >= _LEFT and state % _LEFT == 0:
                break
            spins = back_off(spins, launch.relax)
