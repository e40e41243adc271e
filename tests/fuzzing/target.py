"""What the engine needs of a parser."""

from fuzzing.mutation import mutate_bytes

ACCEPTED = "accepted"


class Target:
    """It is made in a process of its own, and so may patch modules and keep descriptors."""

    def samples(self):
        """Return good inputs. The outcome of each begins with ACCEPTED."""
        raise NotImplementedError

    def run(self, data):
        """Return what came of an input, in words. Raise if that breaks the contract."""
        raise NotImplementedError

    def mutate(self, rng, data, other):
        return mutate_bytes(rng, data, other)
