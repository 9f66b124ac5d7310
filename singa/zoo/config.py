"""The fields of a `config.json`."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from singa.errors import DataError

_MOST_LAYERS = 1024


class Config:
    """Each method reads one field and checks it. A field that is null has its default."""

    def __init__(
        self, fields: Mapping[str, Any], origin: str, file_elements: float = math.inf
    ) -> None:
        self.fields, self.origin, self._file_elements = fields, origin, file_elements
        self.read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        value = self.fields.get(name)
        return default if value is None else value

    def refuse(self, name: str, why: str) -> NoReturn:
        state = f"is {self.fields[name]!r:.80}" if name in self.fields else "is missing"
        raise DataError(f"{self.origin}: {name} {state}, but {why}")

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < 1:
            self.refuse(name, "must be a positive integer")
        return value

    def counts(self, name: str, default: list[int]) -> list[int]:
        """As many as the default has."""
        values = self.get(name, default)
        is_list = isinstance(values, list | tuple) and len(values) == len(default)
        if not (is_list and all(type(each) is int and each > 0 for each in values)):
            self.refuse(name, f"must be {len(default)} positive integers")
        return list(values)

    def depth(self, name: str, default: int | None = None) -> int:
        if (depth := self.count(name, default)) > _MOST_LAYERS:
            self.refuse(name, f"the limit is {_MOST_LAYERS}")
        return depth

    def divisor(self, name: str, of: int, default: int | None = None) -> int:
        if of % (value := self.count(name, default)):
            self.refuse(name, f"must divide {of}")
        return value

    def token(self, name: str, vocabulary: int, default: int | None = None) -> int | None:
        """Null means that there is no such token. A negative one counts from the end."""
        value = self.get(name) if name in self.fields else self.get(name, default)
        if value is None:
            return None
        if type(value) is not int or not -vocabulary <= value < vocabulary:
            self.refuse(name, f"must be one of the {vocabulary} tokens")
        return value % vocabulary

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) is bool or not (isinstance(value, int | float) and 0 < value < 1e38):
            self.refuse(name, "must be a positive number")
        return float(value)

    def probability(self, name: str, default: float) -> float:
        value = self.get(name, default)
        if not (isinstance(value, int | float) and 0 <= value <= 1):
            self.refuse(name, "must be from 0 to 1")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        if (value := self.get(name, default)) not in (False, True):
            self.refuse(name, "must be true or false")
        return bool(value)

    def choice(self, name: str, options: Collection[str], default: str | None = None) -> str:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in options:
            self.refuse(name, f"only these are implemented: {', '.join(options)}")
        return value

    def only(self, **implemented: Any) -> None:
        """Refuse any other value of these fields, since it would change the results."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                self.refuse(
                    name, f"only {value!r} is implemented" if value else "that is not implemented"
                )

    def section(self, name: str) -> "Config":
        if not isinstance(fields := self.get(name, {}), Mapping):
            self.refuse(name, "must be an object")
        return Config(fields, f"{self.origin}, in {name}")

    def expect_elements(self, at_least: int) -> None:
        """Refuse sizes far beyond the file's before anything is allocated."""
        if at_least > 2 * self._file_elements:
            raise DataError(
                f"{self.origin} describes at least {at_least:,} parameters,"
                f" but its weights have {self._file_elements:,}"
            )
