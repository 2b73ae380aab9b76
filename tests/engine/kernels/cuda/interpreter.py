"""Spares Triton's interpreter the work that changes no result, which is about half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


def speed_up_interpreter():
    # It works out whether each integer operation overflowed, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Every call of a helper patches the language anew. Once for each module in a launch is enough.
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    @functools.wraps(launch)
    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
