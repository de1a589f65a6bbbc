"""Files in object stores and on web servers: a path type, and the bytes behind it."""
