"""Triton's interpreter, in half the time. Neither change touches what a kernel computes."""

import dataclasses
import functools
import os


@functools.cache
def prepare():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    # It works out whether each sum of integers overflows, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of a device function. The first time is enough.
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def patching_once(function, *arguments, **keywords):
        if function.fn in seen:
            return function.rewrite()(*arguments, **keywords)
        seen.add(function.fn)
        return call(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = patching_once
