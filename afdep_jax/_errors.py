class ExchangeError(RuntimeError):
    """A fault in an exchange."""


class RouteError(ExchangeError):
    """A token had an invalid expert id. Its output row is NaN, and the exchange goes on working."""

    def __init__(self, message: str, rank: int = -1, token: int = -1, expert_id: int = -1) -> None:
        super().__init__(message)
        self.rank, self.token, self.expert_id = rank, token, expert_id


class PeerError(ExchangeError):
    """The exchange has failed for good. `role` and `rank` name the rank that caused it."""

    def __init__(self, message: str, role: str = "", rank: int = -1) -> None:
        super().__init__(message)
        self.role, self.rank = role, rank
