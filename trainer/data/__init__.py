"""From users' files to micro-batches: readers, the cache, the sampler and the loader."""
