from typing import final

@final
class Lane: ...

@final
class Queues:
    crowd_size: int
