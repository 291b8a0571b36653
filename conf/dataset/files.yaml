# Your own text, JSON, JSON Lines, CSV, TSV or Parquet. It is tokenised once, into a cache.
name: files
path: null # a file, a folder, a glob, or a list of them
