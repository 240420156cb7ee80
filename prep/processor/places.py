"""The earlier home of these names."""

from prep.processor.view import central, choose_places

__all__ = ["central", "choose_places"]
