"""A function for a child process, in a module that is quick to import."""

import os
import random
import time


def perform(action, alive):
    print("a library may print", flush=True)
    actions = {"draw": random.random, "die": lambda: os._exit(1)}
    actions |= {"pause": lambda: time.sleep(0.7), "hang": lambda: time.sleep(60)}
    actions[action]()
    return os.getpid()
