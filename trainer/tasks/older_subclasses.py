"""Keeps a subclass of a shipped task working as it did when it was written."""

from typing import Any

from trainer.config.roles import NEWER_SETTINGS, is_shipped
from trainer.errors import ConfigError

# These were private methods of the shipped tasks, and are now those of their parts.
MOVED_METHODS = (
    *("columns_to_read", "example", "tokenise", "tokenise_all", "survey", "check_model"),
    *("configure", "finish_model", "head_modules", "thin_loss", "own_loss", "prompts", "stop_ids"),
)


def refuse_moved_methods(task_class: type) -> None:
    if moved := [name for name in MOVED_METHODS if callable(getattr(task_class, name, None))]:
        raise ConfigError(
            f"{task_class.__name__}.{moved[0]} would never be called. Override the task's "
            "preprocessor, objective, adapt_config or adapt_model instead."
        )


class WithNewerSettings:
    """A subclass that is older than a setting may use its name for an attribute or a field.

    So a shipped dataclass reads such a setting with `_setting`, and not as an attribute.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        """The constructor's value is kept apart, and replaces nothing if it asks for nothing."""
        is_constructing = "model_source" not in vars(self)
        if name in NEWER_SETTINGS and is_constructing and self._is_shipped_field(name):
            vars(self).setdefault("_newer_settings", {})[name] = value
            idle = NEWER_SETTINGS[name]
            is_idle = value is None or (type(value) is type(idle) and value == idle)
            if is_idle and (name in vars(self) or getattr(type(self), name, None)):
                return
        super().__setattr__(name, value)

    def _setting(self, name: str) -> Any:
        """It has its default if the subclass has declared a field of this name for itself."""
        if self._is_shipped_field(name):
            return vars(self)["_newer_settings"][name]
        return self._shipped_fields()[name].default

    def _is_shipped_field(self, name: str) -> bool:
        shipped = self._shipped_fields()
        return name in shipped and _fields_of(type(self))[name] is shipped[name]

    def _shipped_fields(self) -> dict[str, Any]:
        bases = filter(is_shipped, reversed(type(self).__mro__))
        return {name: field for base in bases for name, field in _fields_of(base).items()}


def _fields_of(owner: type) -> dict[str, Any]:
    return getattr(owner, "__dataclass_fields__", {})
