"""Halves the time that Triton's interpreter takes. Import the fixture to apply it."""

import sys

import pytest


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Triton patches its language again on each call of a device function.

    What it patches depends only on that function's module, so once in a launch is enough.
    """
    interpreter = sys.modules.get("triton.runtime.interpreter")
    if interpreter is None:
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
