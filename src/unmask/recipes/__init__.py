"""Recipe files, their schema, and the building of parts from them."""
