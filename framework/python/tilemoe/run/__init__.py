"""What `tilemoe run` does: it drives the exchange and a layer, checks them and times them."""
