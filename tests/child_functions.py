"""A function for a child process, in a module that is quick to import."""

import os
import random
import time


def perform(action, alive):
    print("a library may print", flush=True)
    {"draw": random.random, "hang": lambda: time.sleep(60), "die": lambda: os._exit(1)}[action]()
    return os.getpid()
