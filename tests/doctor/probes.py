"""Probes that misbehave on the process that `index` names."""

import os
import time


def process_id(config):
    return os.getpid()


def misbehave(config, how, index):
    if os.environ["LOCAL_RANK"] != str(index):
        return time.sleep(0 if how == "hang" else 600)
    if how == "raise":
        raise ValueError("no such shape")
    if how == "crash":
        print("the driver's last words", flush=True)
        os.abort()
    return time.sleep(600)
