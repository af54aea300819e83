"""Names from users' files, made safe and distinct as the names of files."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from foldspeed.data import limits


def safe_name(name: str) -> str:
    """ColabFold's rule, and besides: not hidden, not like a flag, not too long."""
    name = re.sub(r"[^\w.-]|^[.-]", "_", unicodedata.normalize("NFC", name))
    return name.encode()[: limits.MAX_NAME_BYTES].decode(errors="ignore") or "_"


def distinct_names(names: Sequence[str]) -> list[str]:
    """Number the repeats from 2. Case does not tell names apart, as it does not on macOS or Windows."""
    taken = {name.casefold() for name in names}
    counts: Counter[str] = Counter()
    distinct = []
    for name in names:
        key = name.casefold()
        counts[key] += 1
        if counts[key] > 1:
            while f"{key}_{counts[key]}" in taken:
                counts[key] += 1
            name = f"{name}_{counts[key]}"
            taken.add(name.casefold())
        distinct.append(name)
    return distinct
