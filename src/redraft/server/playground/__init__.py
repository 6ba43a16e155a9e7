"""The step-by-step view of a decoding: live in the server's page, or saved as one file."""

from redraft.server.playground.frames import Framer
from redraft.server.playground.offers import offers
from redraft.server.playground.recording import STATIC, Recording

__all__ = ["STATIC", "Framer", "Recording", "offers"]
