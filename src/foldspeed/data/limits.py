"""How large an input may be. Each limit is well above what people really bring."""

MAX_BYTES = 512 * 2**20  # Of one file, unpacked.
MAX_LIST_BYTES = 64 * 2**20  # Of a FASTA file or a table of jobs. The human proteome has 14 MB.
MAX_RECORD_BYTES = 16 * 2**20  # From one '>' of an alignment to the next.
MAX_RESIDUES = 10_000  # Of one chain.
MAX_CHAINS = 1000  # Of one job.
MAX_JOBS = 500_000  # Of one file.
MAX_ROWS = 2_000_000  # Of one alignment.
MAX_NAME_BYTES = 100  # File systems allow 255, and the names of results add to a job's.
