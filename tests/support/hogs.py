"""The start of a program whose tasks and actors take as much memory as a test asks for."""

PRELUDE = """
import os, signal, subprocess, sys
from pathlib import Path
from support import Gate, Tally, wait_until

gate, attempts = Gate(Path.cwd()), Tally(Path.cwd() / "attempts")

def take(mib):
    return b"x" * (mib << 20)

@ray.remote
def hog(mib):
    attempts.add()
    held = take(mib)
    return gate.hold(len(held) >> 20)

@ray.remote
class Keeper:
    def keep(self, mib):
        self.held = take(mib)
        return os.getpid()

    def pid(self):
        return os.getpid()

    def hog(self, mib):
        gate.hold(take(mib))

def report(ref):
    try:
        print("returned", ray.get(ref))
    except ray.exceptions.RayError as error:
        print(f"{type(error).__name__}: {error}")
"""
