"""Wire formats: request bodies, replies, error shapes and engine metric pages. No I/O."""
