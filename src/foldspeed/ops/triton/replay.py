"""Running an op again from a record of its steps, without the Python that worked them out.

At the lengths of training that Python takes longer than the kernels. The steps depend only on how the tensors are laid
out, never on their values, so the second run with one layout is recorded and later ones are replayed. Unlike a CUDA
graph, a record holds no memory and takes tensors wherever they lie.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MOST_RECORDS = 4096  # A model has about 50 for each length.
_ALIGNMENT = 16  # Bytes. Triton compiles a kernel for pointers that this divides, and another for the rest.

_records: OrderedDict[Hashable, "Record | None"] = OrderedDict()
_one_at_a_time = threading.Lock()  # torch has one flag for all threads that says whether a mode is on.


class _Place(NamedTuple):
    """A tensor that lies in the memory of a buffer: one that the op was given, or one that a step allocated."""

    buffer: int
    offset: int  # In bytes.
    layout: tuple[Sequence[int], Sequence[int]] | None  # Its shape and strides, unless it is the whole buffer.

    def tensor(self, buffers: list[Any]) -> Tensor:
        x = buffers[self.buffer]
        if self.layout is None:
            return x
        return x.as_strided(*self.layout, x.storage_offset() + self.offset // x.itemsize)


def _filled(value: Any, buffers: list[Any]) -> Any:
    if type(value) is _Place:
        return value.tensor(buffers)
    return [_filled(x, buffers) for x in value] if type(value) is list else value


class _TorchStep(NamedTuple):
    operator: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    result: int | None  # The buffer that it allocates.

    def run(self, buffers: list[Any], pointers: list[int], _: int) -> None:
        arguments, keywords = self.arguments, self.keywords
        if self.result is None or type(arguments[0]) is not tuple:  # Otherwise all it takes is a shape.
            arguments = _filled(arguments, buffers)
            keywords = {name: _filled(x, buffers) for name, x in keywords.items()}
        result = self.operator(*arguments, **keywords)
        if self.result is not None:
            buffers[self.result], pointers[self.result] = result, result.data_ptr()


class _KernelStep(NamedTuple):
    launch: Callable[..., None]
    arguments: list[Any]
    # The position of each argument that holds tensors; those; and the rest of its tuple, if it is one.
    tensors: list[tuple[int, list[_Place], tuple[int, ...] | None]]

    def run(self, _: list[Any], pointers: list[int], stream: int) -> None:
        arguments = self.arguments.copy()
        for position, places, rest in self.tensors:
            first = pointers[places[0].buffer] + places[0].offset
            if len(places) == 1:
                arguments[position] = first if rest is None else (first, *rest)
            else:
                arguments[position] = (first, pointers[places[1].buffer] + places[1].offset)
        self.launch(*arguments, stream=stream)


class Record(NamedTuple):
    steps: list[tuple[_TorchStep | _KernelStep, list[int]]]  # Each with the buffers that no later one needs.
    temporaries: int

    def replay(self, given: Sequence[Tensor], pointers: list[int], stream: int) -> None:
        buffers, pointers = [*given, *[None] * self.temporaries], pointers + [0] * self.temporaries
        for step, finished in self.steps:
            step.run(buffers, pointers, stream)
            for buffer in finished:
                buffers[buffer] = None


class Recorder(TorchDispatchMode):
    """Sees torch's operators by itself, and is told of kernels. Views leave no step: they are in the places."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[_TorchStep | _KernelStep] = []
        self.layouts: list[tuple[int, Sequence[int], Sequence[int]]] = []
        self.owners: dict[Hashable, int] = {}
        self.last_uses: dict[int, int] = {}
        self.given = len(given)
        for x in given:
            self.owners.setdefault(_memory(x), self._add(x))

    def _add(self, x: Tensor) -> int:
        self.layouts.append((x.data_ptr(), x.shape, x.stride()))
        return len(self.layouts) - 1

    def _place(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return [self._place(each) for each in x] if isinstance(x, list | tuple) and _tensors_in(x) else _frozen(x)
        buffer = self.owners[_memory(x)]
        self.last_uses[buffer] = len(self.steps)
        own = x.data_ptr(), x.shape, x.stride()
        offset = own[0] - self.layouts[buffer][0] if x.numel() else 0
        return _Place(buffer, offset, None if own == self.layouts[buffer] else own[1:])

    def __torch_dispatch__(self, operator: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        read = {_memory(x) for x in _tensors_in([*args, *kwargs.values()])}
        fresh = [x for x in _tensors_in([result]) if _memory(x) not in read]
        if fresh or operator._schema.is_mutable:
            arguments, keywords = [*map(self._place, args)], {name: self._place(x) for name, x in kwargs.items()}
            buffer = None
            if fresh:
                buffer = self.owners[_memory(result)] = self._add(result)
                self.last_uses[buffer] = len(self.steps)
            self.steps.append(_TorchStep(operator, arguments, keywords, buffer))
        return result

    def kernel(self, launch: Callable[..., None], arguments: Sequence[Any]) -> None:
        """A tuple among the arguments is of two tensors, or of one and then numbers."""
        tensors = [
            (position, self._place(found), tuple(x[len(found) :]) if isinstance(x, tuple) else None)
            for position, x in enumerate(arguments)
            if (found := _tensors_in([x]))
        ]
        self.steps.append(_KernelStep(launch, [None if _tensors_in([x]) else x for x in arguments], tensors))

    def record(self) -> Record:
        finished: list[list[int]] = [[] for _ in self.steps]
        for buffer, step in self.last_uses.items():
            if buffer >= self.given:
                finished[step].append(buffer)
        return Record(list(zip(self.steps, finished, strict=True)), len(self.layouts) - self.given)


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _memory(x: Tensor) -> Hashable:
    return x.untyped_storage().data_ptr(), x.dtype


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    return [x for each in values for x in (each if isinstance(each, list | tuple) else [each]) if isinstance(x, Tensor)]


def run(
    function: Callable[[Recorder | None], None], settings: Hashable, tensors: Sequence[Tensor | None], stream: int
) -> None:
    """Do what `function` does. Its steps may depend on `settings` and on the layout of `tensors`, and on no more."""
    given = [x for x in tensors if x is not None]
    pointers = [x.data_ptr() for x in given]
    owners: dict[int, int] = {}
    # Tensors that share memory must do so in the same way each time.
    layouts = [
        (x.shape, x.stride(), x.dtype, x.device, pointer % _ALIGNMENT, first, pointer - pointers[first])
        for i, (x, pointer) in enumerate(zip(given, pointers, strict=True))
        for first in [owners.setdefault(x.untyped_storage().data_ptr(), i)]
    ]
    key = (settings, *[x is None for x in tensors], *layouts)
    if record := _records.get(key):
        record.replay(given, pointers, stream)
    elif key in _records:  # The first run compiled and tuned.
        with _one_at_a_time, Recorder(given) as recorder:
            function(recorder)
        _records[key] = recorder.record()
    else:
        function(None)
        _records[key] = None
        if len(_records) > MOST_RECORDS:
            _records.popitem(last=False)
