"""How large an input may be. Each limit is well above what people really bring."""

MAX_BYTES = 512 * 2**20  # Of one file, unpacked.
MAX_RESIDUES = 10_000  # Of one chain.
MAX_CHAINS = 1000  # Of one job.
MAX_NAME_BYTES = 100  # File systems allow 255, and the names of results add to a job's.
