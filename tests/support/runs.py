"""What a run of training leaves, without its times."""

import json


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(out):
    return [line | {"seconds": None, "data_seconds": None} for line in lines(out / "metrics.jsonl")]


def outcome(out):
    last = {path.name: path.read_bytes() for path in max((out / "checkpoint").iterdir()).iterdir()}
    return metrics(out), (out / "weights.safetensors").read_bytes(), last
