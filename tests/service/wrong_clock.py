"""`reweigh` on a machine whose clock is wrong.

python wrong_clock.py SECONDS run CONFIG ...
"""

import sys
import time


def command(seconds_ahead):
    return (sys.executable, "-P", __file__, str(seconds_ahead))


if __name__ == "__main__":
    ahead, true_time, true_time_ns = int(sys.argv.pop(1)), time.time, time.time_ns
    time.time, time.time_ns = lambda: true_time() + ahead, lambda: true_time_ns() + ahead * 10**9

    from reweigh.streams.cli import main

    main()
