"""The conformance kit. Its public names are in `treadle.testing`."""
