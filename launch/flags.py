"""Settings from flags, `TRIPTYCH_*` variables and a TOML file, in that order of precedence."""

import argparse
import contextlib
import json
import math
import os
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_origin

from pydantic import BaseModel, ValidationError

from engine.validation import describe, suggest

C = TypeVar("C", bound=BaseModel)

ANY_AMOUNT = 0.001
"""The amount for a resource that only marks a kind of node, and should not limit its workers."""


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"triptych {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def parse(self, argv: list[str] | None) -> argparse.Namespace:
        options, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            self.error(f"unknown argument {flag}{suggest(flag, self._option_string_actions)}")
        return options

    def add_set_flag(self, help: str) -> None:
        self.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help)

    def add_settings(self, config: type[BaseModel]) -> None:
        group = self.add_argument_group("settings")
        group.add_argument("--config", metavar="FILE", help="a TOML file of these settings")
        for name, field in config.model_fields.items():
            plain = field.default in (None, False, {}, ())
            text = f"{field.description}{'' if plain else f' (default: {field.default})'}"
            if field.annotation is bool:
                group.add_argument(flag_of(name), action="store_const", const=True, help=text)
            else:
                group.add_argument(flag_of(name), action="append", metavar="VALUE", help=text)

    def settings(self, config: type[C], options: argparse.Namespace) -> C:
        values = self._read_file(options.config or os.environ.get("TRIPTYCH_CONFIG"), config)
        for name, field in config.model_fields.items():
            given = getattr(options, name)
            variable = os.environ.get(f"TRIPTYCH_{name.upper()}")
            # Kubernetes sets TRIPTYCH_PORT=tcp://… for any service that is called triptych.
            if given is None and variable and not variable.startswith("tcp://"):
                given = variable.split(",") if get_origin(field.annotation) is tuple else [variable]
            if given is None:
                continue
            if name.endswith("_resources"):
                values[name] = self._resources(flag_of(name), given)
            elif get_origin(field.annotation) is dict:
                pairs = self.pairs(flag_of(name), given, verbatim=name == "models")
                values[name] = {**values.get(name, {}), **pairs}
            else:
                repeatable = get_origin(field.annotation) is tuple
                values[name] = given if repeatable or given is True else given[-1]
        try:
            return config.model_validate(values)
        except ValidationError as error:
            name, problem = describe(error)
            self.error(f"{flag_of(name)}: {problem}" if name in config.model_fields else problem)

    def pairs(self, flag: str, texts: list[str], verbatim: bool = False) -> dict[str, Any]:
        """Parse KEY=VALUE pairs.

        Any value but a JSON object, or a list of them, stays text, for its field to convert.
        """
        pairs = {}
        for text in texts:
            key, equals, value = text.partition("=")
            if not equals:
                self.error(f"{flag}: expected KEY=VALUE, not {text!r}")
            name = key if verbatim else key.replace("-", "_")
            pairs[name] = (
                self._json(f"{flag} {key}", value) if value.startswith(("{", "[{")) else value
            )
        return pairs

    def keywords(self, texts: list[str]) -> dict[str, Any]:
        """Parse `--set` into a pipeline's keywords. A value that is not valid JSON stays text."""
        keywords = self.pairs("--set", texts)
        for key, text in keywords.items():
            with contextlib.suppress(TypeError, ValueError):
                keywords[key] = json.loads(text)
        return keywords

    def _resources(self, flag: str, texts: list[str]) -> dict[str, Any]:
        """Parse resources, given as JSON as for `ray start`, or as NAME[=AMOUNT] with commas."""
        resources: dict[str, Any] = {}
        for text in texts:
            if text.lstrip()[:1] == "{":
                resources |= self._json(flag, text)
            else:
                parts = (part.partition("=") for part in text.split(",") if part.strip())
                for name, equals, amount in parts:
                    resources[name.strip()] = amount if equals else ANY_AMOUNT
        return resources

    def _json(self, flag: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            self.error(f"{flag}: not valid JSON: {error}")

    def _read_file(self, path: str | None, config: type[BaseModel]) -> dict[str, Any]:
        if not path:
            return {}
        try:
            table = tomllib.loads(Path(path).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            self.error(f"--config {path}: {error}")
        values = {key.lower().replace("-", "_"): value for key, value in table.items()}
        for key in values.keys() - config.model_fields.keys():
            self.error(f"--config {path}: unknown setting {key}{suggest(key, config.model_fields)}")
        for name, field in config.model_fields.items():
            if get_origin(field.annotation) is tuple and isinstance(values.get(name), str):
                values[name] = [values[name]]
        return values


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError("must be more than 0")
        return value

    return number


def fail(message: object) -> NoReturn:
    sys.exit(f"error: {message}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
