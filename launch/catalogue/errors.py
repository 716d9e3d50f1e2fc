"""The error for a mistake in a file of prompts."""


class BadLine(Exception):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")
