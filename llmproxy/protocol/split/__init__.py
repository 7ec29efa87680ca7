"""What the two legs of a split request are sent, for each way that engines transfer a cache. No I/O."""
