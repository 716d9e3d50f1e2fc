"""Every setting, with its default and its help text. The command line is built from them."""

from engine.config.server import Config, ServerConfig

__all__ = ["Config", "ServerConfig"]
