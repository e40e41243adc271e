STARTED: int
EXITED: int

def note(kind: int, who: int, text: str) -> int: ...
