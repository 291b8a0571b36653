# Your own text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow. It is tokenised once, into a cache.
name: files
path: null # a file, a folder, a glob, hf://datasets/OWNER/NAME, or a list of them
