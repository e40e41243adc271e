"""The hello and the reply that end a handshake, once both sides have proved the token."""

from typing import Annotated, Any, Literal

from raylite._core.wire.messages import Message, Request, one_of
from raylite._protocol.specs import Address, Count, NodeKey, ObjectId

RefusalCode = Literal[
    "not_head",  # The dialer wants the head, and has reached another node.
    "wrong_node",  # Another node has taken the address of the one that the dialer wants.
    "fenced",  # The dialer has been declared dead, or belongs to an earlier cluster.
    "drained",  # The dialer has been drained, and so has left the cluster in good order.
]


class Purpose(Request[None]):
    """What a connection to a node is for."""


class OpenLink(Purpose):
    """The connection is to carry the two nodes' messages."""


class OpenMemberLink(Purpose):
    """Like `OpenLink`, from a node whose registration a head has stored.

    Dead nodes are not remembered for ever. So a node that does not know such a dialer refuses it.
    """


class Probe(Purpose):
    """The handshake alone shows that the node can be reached."""


class Heartbeat(Purpose):
    """From a heartbeat proxy: the dialer's daemon lives, and is paused in a debugger."""


class Fetch(Purpose):
    """Send an object's bytes from this offset on."""

    object_id: ObjectId
    start: Count


class CheckPort(Purpose):
    """Dial this address, and send back whether the dialer answers there."""

    address: Address


class Hello(Message):
    key: NodeKey
    target: NodeKey  # 0 for whichever node is the head.
    cluster_id: str  # Empty until the dialer has joined.
    purpose: Annotated[tuple[Any, ...], one_of(Purpose)]


class RankHello(Message):
    """From a rank of `raylite slurm` to rank 0."""

    rank: int
    machine: str
    problem: str | None  # Why the rank could not start its node.


class HelloReply(Message):
    pass


class Accepted(HelloReply):
    key: NodeKey
    cluster_id: str


class Refused(HelloReply):
    code: RefusalCode
    text: str  # For people: the end of a sentence, after "because".
