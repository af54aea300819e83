"""Triton's interpreter, in a third of the time. No change touches what a kernel computes."""

import dataclasses
import functools
import os


@functools.cache
def prepare():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.language import core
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

    # Half of what is left goes into building the same few types again for every value.
    def by_type(build, key_of):
        built = {}

        def init(self, *arguments):
            if (key := key_of(*arguments)) not in built:
                build(self, *arguments)
                built[key] = dict(self.__dict__)
            self.__dict__.update(built[key])

        return init

    shaped = by_type(core.tensor.__init__, lambda _, kind: kind.name)

    def init_tensor(self, handle, kind):
        shaped(self, None, kind)
        self.handle = handle

    core.block_type.__init__ = by_type(core.block_type.__init__, lambda kind, shape: (kind.name, *map(int, shape)))
    core.tensor.__init__ = init_tensor
    look_up, known = interpreter._get_np_dtype, {}

    def np_dtype(kind):
        return known[kind.name] if kind.name in known else known.setdefault(kind.name, look_up(kind))

    interpreter._get_np_dtype = np_dtype


def take_wide_tiles(monkeypatch):
    """The interpreter's time goes by the number of tiles, whatever their size. On a GPU this changes nothing."""
    from foldspeed.ops.triton import launching, tiles

    if os.environ.get("TRITON_INTERPRET") == "1":
        listed = tiles.candidates

        def widened(*key):
            return [tile._replace(n=128, k=max(128, tile.k)) if tile.k else tile for tile in listed(*key)]

        monkeypatch.setattr(tiles, "candidates", widened)
        monkeypatch.setattr(launching, "_chosen", {})
