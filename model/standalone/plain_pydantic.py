"""This is the part of pydantic that the config classes use. Standalone code imports it, since transformers needs none.

It validates strictly and refuses unknown keys as the config classes ask, but it stops at the first problem.
"""

import copy
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

CoreSchema = ErrorDetails = Any
ConfigDict = dict
ValidationInfo = SimpleNamespace
core_schema = SimpleNamespace(with_info_plain_validator_function=lambda function, **_: function)

_LIMITS: dict[str, Callable[[Any, Any], bool]] = {
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "min_length": lambda value, limit: len(value) >= limit,
    "max_length": lambda value, limit: len(value) <= limit,
}


class ValidationError(ValueError):
    def __init__(self, kind: str, message: str, value: object = None, context: object = None) -> None:
        super().__init__(message)
        self.details: dict[str, Any] = {"type": kind, "loc": (), "msg": message, "input": value, "ctx": context}

    def errors(self) -> list[dict[str, Any]]:
        return [self.details]


class PydanticCustomError(ValidationError):
    def __init__(self, kind: str, template: str, context: dict[str, Any]) -> None:
        super().__init__(kind, template.format(**context), context=context)


class Field:
    def __init__(self, default: Any = ..., default_factory: Any = None, exclude_if: Any = None, **limits: Any) -> None:
        self.default = default_factory() if default_factory else default
        self.exclude_if, self.limits = exclude_if, limits
        self.annotation: Any = None


@dataclass(frozen=True)
class _Validator:
    mode: str
    function: Any


def model_validator(mode: str) -> Callable[[Any], _Validator]:
    return lambda function: _Validator(mode, function)


class BaseModel:
    model_fields: ClassVar[dict[str, Field]] = {}
    _validators: ClassVar[list[_Validator]] = []

    def __init_subclass__(cls) -> None:
        members = [vars(each) for each in reversed(cls.__mro__)]
        cls._validators = [value for each in members for value in each.values() if isinstance(value, _Validator)]
        cls.model_fields = {}
        for base in reversed(cls.__mro__):
            for name, annotation in inspect.get_annotations(base).items():
                origin: object = get_origin(annotation)
                if origin is not ClassVar:
                    default = vars(base).get(name, ...)
                    cls.model_fields[name] = field = default if isinstance(default, Field) else Field(default)
                    field.annotation = annotation
        super(cls, cls).__pydantic_init_subclass__()  # type: ignore[misc]

    @classmethod
    def __pydantic_init_subclass__(cls) -> None:
        """A class overrides this to see each of its subclasses once that has its fields."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(vars(self.model_validate(values)))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    @classmethod
    def model_validate(cls, data: Any, context: object = None) -> Self:
        if isinstance(data, cls):
            return data
        if not isinstance(data, dict):
            raise ValidationError("model_type", "", data)
        for validator in cls._validators:
            if validator.mode == "before":
                data = validator.function.__func__(cls, data)
        model, info = object.__new__(cls), ValidationInfo(context=context)
        for name, field in cls.model_fields.items():
            if name in data or field.default is ...:
                vars(model)[name] = _validate_entry(name, Annotated[field.annotation, field], data.get(name, ...), info)
            else:
                vars(model)[name] = copy.copy(field.default)
        for validator in cls._validators:
            if validator.mode == "after":
                model = validator.function(model, info)
        return model

    def model_copy(self, update: dict[str, Any]) -> Self:
        model = copy.copy(self)
        vars(model).update(update)
        return model

    def model_dump(self) -> dict[str, Any]:
        values = ((name, getattr(self, name), field.exclude_if) for name, field in self.model_fields.items())
        return {name: _dump(value) for name, value, omit in values if not (omit and omit(value))}


def _dump(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, dict):
        return {key: _dump(child) for key, child in value.items()}
    return [_dump(child) for child in value] if isinstance(value, list) else value


def _validate_entry(key: str | int, kind: Any, value: Any, info: Any) -> Any:
    """Validate one value of a section or a list, and put its key at the front of an error's path."""
    try:
        if value is ...:
            raise ValidationError("missing", "")
        return _validate(kind, value, info)
    except ValidationError as error:
        error.details["loc"] = (key, *error.details["loc"])
        raise


def _validate(kind: Any, value: Any, info: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _validate_annotated(arguments[0], arguments[1:], value, info)
    if origin in (Union, UnionType):
        errors = []
        for choice in arguments:
            try:
                return _validate(choice, value, info)
            except ValidationError as error:
                errors.append(error)
        raise errors[0]
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_validate_entry(index, arguments[0], child, info) for index, child in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _validate_entry(key, arguments[1], child, info) for key, child in value.items()}
    if origin is None and issubclass(kind, BaseModel):
        return kind.model_validate(value, info.context)
    if kind is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is kind:
        return value
    wanted = f"one of {arguments}" if origin is Literal else f"a valid {kind.__name__}"
    raise ValidationError("type", f"should be {wanted}", value)


def _validate_annotated(kind: Any, marks: tuple[Any, ...], value: Any, info: Any) -> Any:
    for mark in marks:
        if hasattr(mark, "__get_pydantic_core_schema__"):
            return mark.__get_pydantic_core_schema__(kind, None)(value, info)
    value = _validate(kind, value, info)
    for name, limit in (pair for mark in marks if isinstance(mark, Field) for pair in mark.limits.items()):
        if value is not None and not _LIMITS[name](value, limit):
            raise ValidationError("limit", f"should satisfy {name}={limit}", value)
    return value
