"""The functions that test servers offer."""

import time

import numpy as np


def fail(*arguments):
    raise ZeroDivisionError("nothing to divide")


def overwrite(x):
    x.setflags(write=True)
    x[:] = 0


TABLE = {
    "add": lambda a, b=1: a + b,
    "split": lambda x, parts=2: np.split(x, parts),
    "slow": lambda x, seconds: time.sleep(seconds) or x,
    "fail": fail,
    "overwrite": overwrite,
    "exit": lambda: exit(3),
    "unencodable": lambda: {"odd": object()},
}
