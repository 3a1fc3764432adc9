from tests.deploy.clients.stand_in import lockstep, server

__all__ = ["lockstep", "server"]
