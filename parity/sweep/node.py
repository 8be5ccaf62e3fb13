"""A value in a config that knows where it was written, so that each error can say so."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from parity.core.errors import InputError, bad_choice

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Node:
    """Scalars stay text: YAML 1.1 would read `no` as false, `0x64` as 100 and `1e-3` as a word."""

    value: "str | list[Node] | dict[str, Node] | None"
    place: str  # file:line
    path: str = ""  # like sweeps[0].dtype; set on the way down, since aliases share nodes

    def error(self, message: object) -> InputError:
        return InputError(": ".join(filter(None, (self.place, self.path, str(message)))))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this place before the message of an InputError."""
        try:
            yield
        except InputError as error:
            raise self.error(error) from None

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self._expected("one value")
        return self.value

    def read(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        with self.blamed():
            return parse(text)

    def items(self, allow_empty: bool = False) -> "list[Node]":
        """A single value counts as a list of one."""
        if self.value is None or self.value == []:
            if allow_empty:
                return []
            raise self.error("this is empty. Give at least one value.")
        if not isinstance(self.value, list):
            return [self]
        return [Node(x.value, x.place, f"{self.path}[{i}]") for i, x in enumerate(self.value)]

    def axis(self, parse: Callable[[str], T]) -> list[T]:
        return [item.read(parse) for item in self.items()]

    def entries(self) -> "dict[str, Node]":
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self._expected("`key: value` entries")
        prefix = f"{self.path}." if self.path else ""
        return {
            key: Node(x.value, x.place, prefix + (key if key.isprintable() else repr(key))[:80])
            for key, x in self.value.items()
        }

    def fields(self, known: Collection[str], required: Collection[str] = ()) -> "dict[str, Node]":
        entries = self.entries()
        for key, node in entries.items():
            if key not in known:
                if "\N{NO-BREAK SPACE}" in key:
                    raise node.error("this has a no-break space. Replace it with a plain one.")
                if ":" in key:
                    raise node.error("this reads as one word. Put a space after the colon.")
                raise node.error(bad_choice("key", key, known))
        for key in required:
            if key not in entries:
                raise self.error(f"`{key}` is missing. Add it.")
        return entries

    def _expected(self, wanted: str) -> InputError:
        if isinstance(self.value, str):
            found = repr(self.value[:80])
        elif self.value is None:
            found = "nothing"
        else:
            found = "a list" if isinstance(self.value, list) else "a mapping"
        return self.error(f"found {found}. Write {wanted} here.")
