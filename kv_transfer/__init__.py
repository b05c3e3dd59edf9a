"""Internal. Both ends of a cache transfer over NIXL."""
