"""Checks on a task section whose keys depend on one another."""

from collections.abc import Collection

from google.protobuf.message import Message

from fedbeam.core.errors import InputError


def given(section: Message) -> list[str]:
    """The keys that the task sets."""
    return [field.name for field, _ in section.ListFields()]


def refuse_others(section: Message, path: str, allowed: Collection[str], context: str) -> None:
    """Refuses a key that would be ignored. `context` ends the sentence "... has no effect"."""
    for key in given(section):
        if key not in allowed:
            raise InputError(f"{path}.{key} has no effect {context}: remove it")
