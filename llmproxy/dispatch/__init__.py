"""Makes every decision about a request. It sees no bytes and no sockets."""
