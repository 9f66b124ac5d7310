"""Where the first release's manual had these two."""

from singa.dist.transport.host import HostTransport, Wire

__all__ = ["HostTransport", "Wire"]
