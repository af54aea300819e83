import math

import pytest

import foldspeed as fs
from foldspeed import memory

MACHINE = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    4000 kB\nSwapFree: 1000 kB\nHugePages_Total: 0\n"}
V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 5000 * 1024),
        ({"proc/self/cgroup": "0::/\n", f"{V2}memory.max": "max\n", f"{V2}memory.current": "5\n"}, 5000 * 1024),
        (
            {  # The limit is on the job, and the process is in one of its steps.
                "proc/self/cgroup": "0::/job/step\n",
                **{f"{V2}job/step/memory.max": "max\n", f"{V2}job/step/memory.current": "1\n"},
                **{f"{V2}job/memory.max": "1000\n", f"{V2}job/memory.current": "700\n"},
                f"{V2}job/memory.stat": "anon 500\nfile 200\ninactive_file 150\nactive_file 50\n",
            },
            500,
        ),
        (
            {  # A container sees its own group at the root, under the name that the host has for it.
                "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
                **{f"{V1}memory.limit_in_bytes": "1000\n", f"{V1}memory.usage_in_bytes": "400\n"},
                f"{V1}memory.stat": "inactive_file 7\ntotal_inactive_file 100\n",
            },
            700,
        ),
        ({"proc/self/cgroup": "0::/\n", f"{V2}memory.max": "10\n", f"{V2}memory.current": "12\n"}, 0),
    ],
)
def test_the_tightest_limit_counts(files, expected, tmp_path, monkeypatch):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    monkeypatch.delenv("FOLDSPEED_MEMORY", raising=False)
    assert memory.available() == expected


@pytest.mark.parametrize(("text", "expected"), [("64", 64e9), (" 1.5 GB ", 1.5e9), ("8g", 8e9), ("inf", math.inf)])
def test_the_user_may_say_what_is_free(text, expected, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_MEMORY", text)
    assert memory.available() == expected


@pytest.mark.parametrize("text", ["0", "-1", "nan", "lots", "512MB", "5b"])
def test_other_text_is_refused(text, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_MEMORY", text)
    with pytest.raises(fs.SettingError, match="Give a number of GB"):
        memory.available()
