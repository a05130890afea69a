"""Groups on one node. A call is one op, whose kernel reads and writes the peers' windows."""
