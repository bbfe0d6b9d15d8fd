"""One image: decoding it, and augmenting it on the host and on the device."""
