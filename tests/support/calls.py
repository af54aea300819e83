from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """Collects the calls of our own operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "foldspeed":
            self.seen.append((function, arguments))
        return function(*arguments, **keywords or {})
