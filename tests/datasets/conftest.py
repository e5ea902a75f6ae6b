from tests.utils.loopback import server

__all__ = ["server"]
