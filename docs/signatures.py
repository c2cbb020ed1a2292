"""Gives the API reference the constructors of `Settings` subclasses, which become dataclasses only at run time."""

import inspect

import griffe

from o2bjax._settings import Settings


class SettingsSignatures(griffe.Extension):
    def on_class(self, *, cls, **_):
        if not any(base.name == Settings.__name__ for base in cls.mro()):
            return
        actual = griffe.dynamic_import(cls.path)
        if inspect.isabstract(actual):
            return
        parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
        for parameter in inspect.signature(actual).parameters.values():
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            kind = griffe.ParameterKind[parameter.kind.name.lower()]
            parameters.append(griffe.Parameter(parameter.name, kind=kind, default=default))
        cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
