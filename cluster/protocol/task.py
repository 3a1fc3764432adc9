"""What kind of work a request is, as far as the scheduler, the prefix cache and the router must know."""

from lockstep.workers.protocol.wire import message


@message
class Task:
    """The defaults describe generation by a decoder."""

    chunked: bool = True
    """Whether its prefill may be split over steps. If not, the whole sequence must fit `max_num_batched_tokens`."""
    prefix_cached: bool = True
    """Whether it reads and fills the prefix cache."""
    cache_key: bytes = b""
    """A digest of whatever changes its cache besides its tokens. Requests share a prefix only if theirs are equal."""


GENERATE = Task()
